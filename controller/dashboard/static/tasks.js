// A job's tasks, filtered and paged. The filter is in the address, so it can be kept and gone back to.

import { html, useRef } from "./vendor/preact.js";
import { get, now, useGet, usePoll } from "./api.js";
import { count, duration, hasEnded, reason, ruleName, size } from "./format.js";
import { Pending, State, Table, TextFilter, jobLink, taskLink } from "./parts.js";

const PAGE_TASKS = 50;
const STATES = ["running", "waiting", "succeeded", "failed", "skipped", "cancelled", "moved"];

export const runTime = (attempt) => duration(attempt.seconds ?? (attempt.started && now() - attempt.started));

export function TaskTable({ label, job, tasks }) {
  const last = (show) => (task) => task.attempts.length > 0 && show(task.attempts.at(-1), task);
  const columns = [
    { title: "Task", kind: "id", cell: (task) => String(task.task) },
    {
      title: "Command",
      kind: "main",
      cell: (task) => html`
        <a class="clipped code" href=${taskLink(job, task.task)} title=${task.command}>${task.command || `task ${task.task}`}</a>
        ${reason(task) && html`<p class="why brief">${reason(task)}</p>`}`,
    },
    tasks.some((task) => task.label && task.label !== task.command) &&
      { title: "Rule", kind: "wide", cell: (task) => task.label && html`<span class="clipped" title=${task.label}>${task.label}</span>` },
    { title: "State", kind: "status", cell: (task) => html`<${State} state=${task.state} />` },
    {
      title: "Node",
      kind: "wide",
      cell: last(({ node, attempt }) => html`<span class="clipped" title=${node}>${node} ${attempt > 1 && html`<small>attempt ${attempt}</small>`}</span>`),
    },
    { title: "Time", kind: "number time", cell: last(runTime) },
    { title: "Memory", kind: "number time", cell: last((attempt) => size(attempt.peak_memory)) },
  ];
  return html`<${Table} label=${label} columns=${columns.filter(Boolean)} rows=${tasks} rowKey=${(task) => task.task} />`;
}

/** The controller searches in slices, and says where it stopped. */
async function findPage(job, filter, showPart) {
  const page = { tasks: [], next: filter.first ?? 0 };
  do {
    const slice = await get(`jobs/${job}/tasks`, { ...filter, first: page.next, limit: PAGE_TASKS - page.tasks.length });
    page.tasks = [...page.tasks, ...slice.tasks];
    page.next = slice.next;
  } while (page.next != null && page.tasks.length < PAGE_TASKS && showPart({ ...page, searching: true }));
  return page;
}

function Choice({ label, value, choices, name = (choice) => choice, onChoice }) {
  const all = value == null || choices.includes(value) ? choices : [value, ...choices];
  return html`
    <label>${label}
      <select onChange=${(event) => onChoice(all[event.target.selectedIndex - 1])}>
        <option selected=${value == null}>any</option>
        ${all.map((choice) => html`<option key=${choice} selected=${choice === value}>${name(choice)}</option>`)}
      </select>
    </label>`;
}

export function Tasks({ job, live, query }) {
  const { state, rule, node, text, first } = query;
  const filter = { state, rule, node, text, first };
  const key = JSON.stringify(filter);
  const settled = useRef(); // the filter whose page is whole, and is not to be replaced by a part
  const { data: page, error } = usePoll(async (show) => {
    const found = await findPage(job, filter, (part) => show(settled.current?.key === key ? settled.current.found : part));
    settled.current = { key, found };
    return found;
  }, key, { live, every: ({ tasks, next }) => (next != null && tasks.every(hasEnded) ? 4000 : 1000) });
  const { data: choices } = useGet(`jobs/${job}/choices`, {}, { live, every: () => 10000 });
  const starts = useRef(new Map()); // where each page was reached from
  const narrow = (change) => location.replace(jobLink(job, { ...filter, first: null, ...change }));
  const turn = (to) => location.assign(jobLink(job, { ...filter, first: to }));
  const next = () => (starts.current.set(String(page.next), first), turn(page.next));
  const filtered = [state, rule, node, text, first].some((value) => value != null);
  return html`
    <div class="tools">
      <${TextFilter} aria-label="Search the commands" placeholder="Search the commands  ( / )" value=${text} onSettled=${(typed) => narrow({ text: typed || null })} />
      <${Choice} label="State" value=${state} choices=${STATES} onChoice=${(choice) => narrow({ state: choice })} />
      ${(choices?.rules.length > 1 || rule != null) &&
        html`<${Choice} label="Rule" value=${rule} choices=${choices?.rules ?? []} name=${ruleName} onChoice=${(choice) => narrow({ rule: choice })} />`}
      <${Choice} label="Node" value=${node} choices=${choices?.nodes ?? []} onChoice=${(choice) => narrow({ node: choice })} />
      <label>From task <${TextFilter} type="number" min="0" value=${first} onSettled=${(typed) => narrow({ first: typed || null })} /></label>
    </div>
    ${!page ? html`<${Pending} error=${error} />` : html`
      ${page.tasks.length > 0 && html`<${TaskTable} label="Tasks" job=${job} tasks=${page.tasks} />`}
      ${page.searching && html`<p class="empty" role="status">Searching, at task ${count(page.next)}…</p>`}
      ${!page.searching && !page.tasks.length && html`<p class="empty">${filtered ? "No task matches." : "The job has no tasks."}</p>`}
      ${(first != null || page.next != null) && html`
        <p class="foot">
          <button disabled=${first == null} onClick=${() => turn(starts.current.get(first))}>
            ${first == null || starts.current.has(first) ? "Previous page" : "First page"}
          </button>
          <button disabled=${page.next == null} onClick=${next}>Next page</button>
        </p>`}`}`;
}
