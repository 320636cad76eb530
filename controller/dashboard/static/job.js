// One job: how far it is, what can be done to it, and its three views.

import { html, useMemo } from "./vendor/preact.js";
import { now, useGet } from "./api.js";
import { count, duration, moment, timeLeft, tone } from "./format.js";
import { Graph } from "./graph.js";
import { Action, Failure, Heading, Pending, Progress, State, countOf, fraction, jobLink } from "./parts.js";
import { Tasks } from "./tasks.js";
import { Timeline } from "./timeline.js";

const TABS = { tasks: ["Tasks", Tasks], graph: ["Graph", Graph], timeline: ["Timeline", Timeline] };

function Summary({ job, info }) {
  const { id } = job;
  const live = job.ended == null;
  const title = job.name || `job ${id}`;
  const times = [
    `submitted ${moment(job.submitted)}`,
    job.started && `${live ? "running for" : "took"} ${duration((job.ended ?? now()) - job.started)}`,
    timeLeft(job) && `${timeLeft(job)} left`,
  ];
  return html`
    <div class="title">
      <${Heading} title=${title} />
      <${State} state=${job.state} />
      <span class="actions">
        ${job.failed > 0 && info?.standing && html`<${Action} path="jobs/${id}/retry">Retry failed tasks<//>`}
        ${live && html`<${Action} path="jobs/${id}/cancel" question="Cancel job ${id} (${title}), and stop its running tasks?">Cancel job<//>`}
      </span>
    </div>
    ${job.why && html`<p class="note">${job.why}</p>`}
    ${job.failure && html`<p class="note bad">First failure: <${Failure} job=${job} /></p>`}
    <section class="standing">
      <${Progress} counts=${job} />
      <p>
        <b>${fraction(job)} done</b>
        ${["succeeded", "failed", "skipped", "cancelled", "running", "waiting"].filter((state) => countOf(job, state)).map((state) => html`
          <a key=${state} class="legend" href=${jobLink(id, { state })}><i class=${tone(state)} />${count(countOf(job, state))} ${state}</a>`)}
        <small>${times.filter(Boolean).join(" · ")}</small>
      </p>
    </section>`;
}

export function Job({ id, tab, query, info }) {
  const { data: job, error } = useGet(`jobs/${id}/summary`);
  const [View, live] = [TABS[tab][1], job?.ended == null];
  // Each view keeps its own pace, and is not drawn again for the summary's sake.
  const view = useMemo(() => html`<${View} job=${id} live=${live} query=${query} />`, [View, live, query]);
  if (error) return html`<${Pending} error=${error} />`;
  return html`
    <p class="crumbs"><a href="#/">Overview</a> / job ${id}</p>
    ${job ? html`<${Summary} job=${job} info=${info} />` : html`<div class="awaited" />`}
    <nav class="tabs" aria-label="Views of the job">
      ${Object.entries(TABS).map(([name, [text]]) => html`
        <a href="#/jobs/${id}${name === "tasks" ? "" : `/${name}`}" aria-current=${name === tab && "page"}>${text}</a>`)}
    </nav>
    <section>${view}</section>`;
}
