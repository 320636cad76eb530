// One task: its command, why it waits, its attempts and its output.

import { html } from "./vendor/preact.js";
import { useGet } from "./api.js";
import { count, duration, hasEnded, moment, reason, size, tone } from "./format.js";
import { Output } from "./output.js";
import { Action, Heading, Pending, State, Table, jobLink, taskLink } from "./parts.js";
import { TaskTable, runTime } from "./tasks.js";

const ATTEMPT_COLUMNS = [
  { title: "Attempt", kind: "id", cell: (attempt) => String(attempt.attempt) },
  {
    title: "Node",
    kind: "main",
    cell: (attempt) => html`${attempt.node}${reason(attempt) && html`<p class="why">${reason(attempt)}</p>`}`,
  },
  { title: "State", kind: "status", cell: (attempt) => html`<${State} state=${attempt.state} />` },
  { title: "Started", kind: "number wide", cell: (attempt) => moment(attempt.started) },
  { title: "Time", kind: "number time", cell: (attempt) => attempt.started && runTime(attempt) },
  { title: "CPU", kind: "number time", cell: (attempt) => attempt.cpu_seconds && duration(attempt.cpu_seconds) },
  { title: "Memory", kind: "number time", cell: (attempt) => size(attempt.peak_memory) },
];

function Facts({ task }) {
  const asks = [
    `${task.cpus} CPU${task.cpus > 1 ? "s" : ""}`,
    size(task.memory),
    ...Object.entries(task.resources).map(([name, amount]) => `${amount} ${name}`),
  ];
  const facts = [
    ["Rule", task.label && html`<a href=${jobLink(task.job, { rule: task.label })}>${task.label}</a>`],
    ["Directory", task.directory],
    ["Asks for", asks.filter(Boolean).join(", ")],
    ["Time limit", duration(task.timeout)],
    ["Retries", task.retries < 0 ? "no limit" : task.retries],
    ...Object.entries(task.files).map(([descriptor, path]) => [`${["stdin", "stdout", "stderr"][descriptor]} file`, path]),
    ["Holds up", task.awaited_by.length && task.awaited_by.map((later) => html`<a href=${taskLink(task.job, later)}>${later}</a>${" "}`)],
  ];
  return html`<dl class="facts">${facts.filter(([, value]) => value).map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}</dl>`;
}

export function Task({ job, number, info }) {
  const { data: task, error } = useGet(`jobs/${job}/tasks/${number}`);
  const { data: owner } = useGet(`jobs/${job}/summary`, {}, { live: false });
  if (!task) return html`<${Pending} error=${error} />`;
  const live = !hasEnded(task);
  const attempt = task.attempts.at(-1)?.attempt;
  const failed = tone(task.state) === "bad" || task.state === "lost";
  return html`
    <p class="crumbs clipped"><a href="#/">Overview</a> / <a href=${jobLink(job)}>${owner?.name || `job ${job}`}</a> / task ${number}</p>
    <div class="title">
      <${Heading} title=${task.line && task.command !== task.line && task.command.length < 200 ? task.command : `Task ${job}_${number}`} />
      <${State} state=${task.state} />
      <span class="actions">
        ${failed && info?.standing && html`<${Action} path="jobs/${job}/retry">Retry the job's failed tasks<//>`}
        ${live && html`<${Action} path="jobs/${job}/tasks/${number}/cancel" question="Cancel task ${job}_${number}?">Cancel task<//>`}
      </span>
    </div>
    ${reason(task) && html`<p class="note ${failed ? "bad" : ""}">${reason(task)}</p>`}
    <section>
      <pre class="command" tabindex="0" aria-label="Command">${task.line || task.command}</pre>
      <${Facts} task=${task} />
    </section>
    ${attempt && html`
      <${Output} key=${attempt} task=${task} attempt=${attempt} live=${live} standing=${info?.standing} />
      <section>
        <h2>Attempts</h2>
        <${Table} label="Attempts" columns=${ATTEMPT_COLUMNS} rows=${task.attempts.slice(-100)} rowKey=${(row) => row.attempt} />
      </section>`}
    ${task.needs.length > 0 && html`
      <section>
        <h2>Comes after ${task.needs.length < task.after_count && html`<small>${task.needs.length} of ${count(task.after_count)}</small>`}</h2>
        <${TaskTable} label="Earlier tasks" job=${job} tasks=${task.needs} />
      </section>`}`;
}
