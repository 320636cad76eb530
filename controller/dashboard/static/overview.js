// The mesh at a glance: jobs, nodes and throughput.

import { html, useEffect, useRef, useState } from "./vendor/preact.js";
import { now, useGet } from "./api.js";
import { count, duration, moment, plural, timeLeft, timeOfDay } from "./format.js";
import {
  Action, Failure, Heading, Legend, Meter, Pending, Progress, State, Table, countOf, fraction, jobLink, useWidth,
} from "./parts.js";

const RECENT_JOBS = 15;
const FIRST_NODES = 16;
const sum = (values) => values.reduce((total, value) => total + value, 0);

export function Overview({ query }) {
  const { data, error } = useGet("overview", { finished: RECENT_JOBS, before: query.before });
  if (!data) return html`<${Pending} error=${error} />`;
  const unfinished = data.jobs.filter((job) => job.ended == null);
  const finished = data.jobs.filter((job) => job.ended != null);
  const unlisted = data.running_jobs + data.waiting_jobs - unfinished.length;
  return html`
    <div class="unseen"><${Heading} title="Overview" /></div>
    <div class="summary">
      <${Figures} data=${data} />
      <${Throughput} samples=${data.throughput} />
    </div>
    <section>
      <h2>Running and waiting</h2>
      ${unfinished.length
        ? html`<${Jobs} label="Unfinished jobs" jobs=${unfinished} times=${UNFINISHED_TIMES} />`
        : html`<p class="empty">Nothing runs or waits.</p>`}
      ${unlisted > 0 && html`<p class="foot">And ${plural(unlisted, "more job")}: <code>jobmesh jobs</code> lists all.</p>`}
    </section>
    <${Nodes} nodes=${data.nodes} />
    <section>
      <h2>Finished</h2>
      ${finished.length
        ? html`<${Jobs} label="Finished jobs" jobs=${finished} times=${FINISHED_TIMES} />`
        : html`<p class="empty">${query.before ? "There are no older jobs." : "No job has finished yet."}</p>`}
      <p class="foot">
        ${query.before && html`<a href="#/">Latest jobs</a>`}
        ${finished.length >= RECENT_JOBS && html`<a href="#/?before=${finished.at(-1).id}">Older jobs</a>`}
      </p>
    </section>`;
}

function Figures({ data }) {
  const present = data.nodes.filter((node) => ["up", "draining", "drained", "benched"].includes(node.state));
  const missing = data.nodes.filter((node) => node.state !== "on demand").length - present.length;
  const lately = data.throughput.slice(-10);
  const rate = sum(lately.map(([, succeeded, failed]) => succeeded + failed)) / (lately.length || 1);
  const figure = (name, value, detail) => html`<div><dt>${name}</dt><dd>${value} <small>${detail}</small></dd></div>`;
  return html`
    <dl class="figures">
      ${figure("Tasks running", count(data.running_tasks), `${count(data.waiting_tasks)} waiting`)}
      ${figure("Slots in use", count(sum(present.map((n) => n.busy))), `of ${count(sum(present.map((n) => n.slots)))}`)}
      ${figure("Nodes", count(present.length), missing > 0 && html`<b class="problem">${missing} missing</b>`)}
      ${figure("Tasks a second", rate < 100 ? rate.toFixed(1) : count(Math.round(rate)), "")}
    </dl>`;
}

function Throughput({ samples }) {
  const [box, width] = useWidth();
  const chart = useRef();
  useEffect(() => {
    const colour = (name, opacity = "") => () => getComputedStyle(box.current).getPropertyValue(name).trim() + opacity;
    const axis = { stroke: colour("--muted"), font: "11px system-ui, sans-serif", ticks: { show: false } };
    const series = (label, name) => ({ label, stroke: colour(name), fill: colour(name, "22"), width: 1.5, points: { show: false } });
    const options = {
      width: 300,
      height: 120,
      legend: { show: false },
      cursor: { show: false },
      scales: {
        x: { range: (_, first, last) => [Math.min(first ?? now(), (last ?? now()) - 60), last ?? now()] },
        y: { range: (_, __, most) => [0, Math.max(1, most) * 1.1] },
      },
      axes: [
        { ...axis, size: 24, space: 90, grid: { show: false }, values: (_, ticks) => ticks.map(timeOfDay) },
        { ...axis, size: 48, space: 24, grid: { stroke: colour("--line"), width: 1 } },
      ],
      series: [{}, series("succeeded", "--good"), series("failed", "--bad")],
    };
    chart.current = new uPlot(options, [[], [], []], box.current);
    return () => chart.current.destroy();
  }, []);
  useEffect(() => void (width && chart.current.setSize({ width, height: 120 })), [width]);
  useEffect(() => {
    // Each point is the mean of five seconds: a slow mesh would otherwise draw only spikes.
    const mean = (column) => samples.map((_, at) => {
      const span = samples.slice(Math.max(0, at - 4), at + 1);
      return sum(span.map((sample) => sample[column])) / span.length;
    });
    const failed = mean(2).map((rate, at, rates) => (rate || rates[at - 1] || rates[at + 1] ? rate : null));
    chart.current.setData([samples.map(([time]) => time), mean(1), failed]);
  }, [samples]);
  return html`
    <section>
      <h2>Throughput <small>tasks a second</small> <${Legend} states=${["succeeded", "failed"]} /></h2>
      <div ref=${box} class="chart" role="img" aria-label="Tasks a second, over the last ten minutes" />
    </section>`;
}

const UNFINISHED_TIMES = [
  { title: "Elapsed", kind: "number time", cell: (job) => job.started && duration(now() - job.started) },
  { title: "Time left", kind: "number time", cell: timeLeft },
];
const FINISHED_TIMES = [
  { title: "Took", kind: "number time", cell: (job) => job.started && duration(job.ended - job.started) },
  { title: "Ended", kind: "number time", cell: (job) => moment(job.ended) },
];

function Jobs({ label, jobs, times }) {
  const columns = [
    { title: "Job", kind: "id", cell: (job) => String(job.id) },
    {
      title: "Name",
      kind: "main",
      cell: (job) => html`
        <a class="clipped" href=${jobLink(job.id)} title=${job.name}>${job.name || `job ${job.id}`}</a>
        ${job.why && html`<p class="why">${job.why}</p>`}
        ${job.failure && html`<p class="why brief"><${Failure} job=${job} /></p>`}`,
    },
    { title: "State", kind: "status", cell: (job) => html`<${State} state=${job.state} />` },
    {
      title: "Progress",
      kind: "gauge",
      cell: (job) => html`<div><${Progress} counts=${job} /><span>${fraction(job)}</span></div>`,
    },
    {
      title: "Failed",
      kind: "number short",
      cell: (job) => countOf(job, "failed") &&
        html`<a class="problem" href=${jobLink(job.id, { state: "failed" })}>${count(countOf(job, "failed"))}</a>`,
    },
    ...times,
  ];
  return html`<${Table} label=${label} columns=${columns} rows=${jobs} rowKey=${(job) => job.id} />`;
}

function NodeAction({ node }) {
  const resume = ["draining", "drained", "benched"].includes(node.state);
  if (!resume && node.state !== "up") return null;
  const verb = resume ? "Resume" : "Drain";
  const path = `nodes/${encodeURIComponent(node.name)}/${verb.toLowerCase()}`;
  return html`<${Action} path=${path} label="${verb} ${node.name}">${verb}<//>`;
}

const NODE_COLUMNS = [
  {
    title: "Node",
    kind: "main",
    cell: (node) => html`
      <b>${node.name}</b> <small>${![node.name, ":"].includes(node.address) && node.address}</small>
      ${node.reason && html`<p class="why">${node.reason}</p>`}
      ${node.jobs.length > 0 && html`
        <p class="why links">
          ${node.jobs.slice(0, 4).map((job) => html`
            <a key=${job.id} class="clipped" href=${jobLink(job.id, { state: "running", node: node.name })}>${job.running} × ${job.name || `job ${job.id}`}</a>`)}
          ${node.jobs.length > 4 && `and ${plural(node.jobs.length - 4, "more job")}`}
        </p>`}`,
  },
  { title: "State", kind: "status", cell: (node) => html`<${State} state=${node.state} />` },
  {
    title: "Slots in use",
    kind: "gauge",
    cell: (node) => node.slots && html`<div><${Meter} share=${node.busy / node.slots} /><span>${node.busy} / ${node.slots}</span></div>`,
  },
  {
    title: "Last heard",
    kind: "number wide",
    cell: ({ heartbeat_age: age }) => age != null && `${age < 10 ? `${age.toFixed(1)} s` : duration(age)} ago`,
  },
  { title: "", kind: "number time", cell: (node) => html`<${NodeAction} node=${node} />` },
];

function Nodes({ nodes }) {
  const [all, setAll] = useState(false);
  const byName = new Intl.Collator(undefined, { numeric: true }).compare;
  const sorted = [...nodes].sort((a, b) => byName(a.name, b.name));
  // A node in trouble is never among those left out.
  const shown = sorted.filter((node, at) => all || at < FIRST_NODES || node.state !== "up");
  return html`
    <section>
      <h2>Nodes</h2>
      ${nodes.length
        ? html`<${Table} label="Nodes" columns=${NODE_COLUMNS} rows=${shown} rowKey=${(node) => node.name + node.address} />`
        : html`<p class="empty">The mesh has no nodes. <code>jobmesh nodes add</code> adds one.</p>`}
      ${(all || shown.length < nodes.length) && html`
        <p class="foot"><button onClick=${() => setAll(!all)}>${all ? "Show fewer" : `Show all ${count(nodes.length)}`}</button></p>`}
    </section>`;
}
