// Run time and peak memory, by job name and rule.

import { html, useState } from "./vendor/preact.js";
import { useGet, withQuery } from "./api.js";
import { count, duration, moment, size } from "./format.js";
import { Heading, Meter, Pending, Table, TextFilter, jobLink } from "./parts.js";

const LATEST_JOBS = 2000;
const MOST_ROWS = 200;

function columnsFor(rows) {
  const gauge = (field, show) => {
    const most = rows.reduce((found, row) => Math.max(found, row[field]), 0) || 1;
    return (row) => row[field] != null && html`<div><${Meter} share=${row[field] / most} /><span>${show(row[field])}</span></div>`;
  };
  return [
    {
      field: "name",
      title: "Job name and rule",
      kind: "main",
      cell: (row) => html`
        <a class="clipped" title=${row.name} href=${jobLink(row.last_job, { rule: row.rule || null })}>${row.name || "no name"}</a>
        ${row.rule && html`<p class="why code clipped" title=${row.rule}>${row.rule}</p>`}`,
    },
    { field: "jobs", title: "Jobs", kind: "number short", cell: (row) => count(row.jobs) },
    { field: "runs", title: "Runs", kind: "number short", cell: (row) => count(row.runs) },
    { field: "failed", title: "Failed", kind: "number short", cell: (row) => row.failed && html`<span class="problem">${count(row.failed)}</span>` },
    { field: "mean_seconds", title: "Mean time", kind: "gauge small", cell: gauge("mean_seconds", duration) },
    { field: "longest_seconds", title: "Longest", kind: "number time", cell: (row) => duration(row.longest_seconds) },
    { field: "total_seconds", title: "Total", kind: "number time", cell: (row) => row.runs && duration(row.total_seconds) },
    { field: "peak_memory", title: "Peak memory", kind: "gauge small", cell: gauge("peak_memory", size) },
    { field: "last_submitted", title: "Last run", kind: "number time", cell: (row) => moment(row.last_submitted) },
  ];
}

export function History({ query }) {
  const { data, error } = useGet("history", { latest: LATEST_JOBS }, { every: () => 3000 });
  const [order, setOrder] = useState({ field: "last_submitted", sign: -1 });
  const sought = (query.text ?? "").toLowerCase();
  const compare = (a, b) => (order.field === "name" ? a.name.localeCompare(b.name) : a[order.field] - b[order.field]);
  const rows = (data ?? [])
    .filter((row) => `${row.name}\n${row.rule}`.toLowerCase().includes(sought))
    .sort((a, b) => order.sign * compare(a, b));
  const sorted = order.sign > 0 ? "ascending" : "descending";
  const columns = columnsFor(rows).map((column) => ({ ...column, sorted: column.field === order.field ? sorted : null }));
  const sortBy = ({ field }) => setOrder({ field, sign: field === order.field ? -order.sign : field === "name" ? 1 : -1 });
  const heading = (column) => html`<button onClick=${() => sortBy(column)}>${column.title}</button>`;
  return html`
    <div class="title"><${Heading} title="History" /></div>
    <section>
      <div class="tools">
        <${TextFilter} aria-label="Search names and rules" placeholder="Search names and rules  ( / )" value=${query.text}
          onSettled=${(text) => location.replace(withQuery("#/history", { text: text || null }))} />
      </div>
      ${!data ? html`<${Pending} error=${error} />`
        : !rows.length ? html`<p class="empty">${sought ? "Nothing matches." : "No job has run yet."}</p>`
        : html`<${Table} label="History" columns=${columns} heading=${heading} rows=${rows.slice(0, MOST_ROWS)} rowKey=${(row) => `${row.name}\n${row.rule}`} />`}
      <p class="foot">
        <span>
          ${rows.length > MOST_ROWS && `These are the first ${MOST_ROWS} of ${count(rows.length)} rows. `}
          This covers up to the latest ${count(LATEST_JOBS)} jobs. <code>jobmesh history --csv</code> exports all of a standing controller's.
        </span>
      </p>
    </section>`;
}
