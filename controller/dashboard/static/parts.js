// What several pages are built from. Preact writes every value as text, never as markup.

import { html, useEffect, useLayoutEffect, useRef, useState } from "./vendor/preact.js";
import { post, withQuery } from "./api.js";
import { count, reason, tone } from "./format.js";

export const jobLink = (job, filter = {}) => withQuery(`#/jobs/${job}`, filter);
export const taskLink = (job, task) => `#/jobs/${job}/tasks/${task}`;

export const State = ({ state }) => html`<span class="state ${tone(state)}">${state}</span>`;

export const Pending = ({ error }) =>
  error ? html`<p class="note bad" role="alert">${error}</p>` : html`<p class="empty loading">Loading…</p>`;

/** The controller counts the tasks that were skipped among the failed. The pages keep the two apart. */
export const countOf = (counts, state) => (state === "failed" ? Math.max(0, counts.failed - counts.skipped) : counts[state]);

/** The shares of a job's or a rule's tasks, each with its state, in the order that bars show them. */
export const shares = (counts) =>
  ["succeeded", "failed", "skipped", "cancelled", "running"]
    .map((state) => [state, countOf(counts, state) / counts.total])
    .filter(([, share]) => share > 0);

export const doneOf = (counts) => counts.succeeded + counts.failed + counts.cancelled;

export const Progress = ({ counts }) => html`
  <div class="bar" role="progressbar" aria-label="Tasks done" aria-valuenow=${doneOf(counts)} aria-valuemax=${counts.total}>
    ${shares(counts).map(([state, share]) => html`<i key=${state} class=${tone(state)} style=${{ width: `${share * 100}%` }} />`)}
  </div>`;

export const Meter = ({ share }) => html`<div class="bar"><i class="busy" style=${{ width: `${share * 100}%`, minWidth: 0 }} /></div>`;

export const fraction = (job) => `${count(doneOf(job))} / ${count(job.total)}${job.sealed === false ? "+" : ""}`;

export const Failure = ({ job: { id, failure } }) => html`
  <a href=${taskLink(id, failure.task)}>task ${failure.task}</a>${failure.node && ` on ${failure.node}`}: ${reason(failure) || failure.state}`;

export function Heading({ title, children }) {
  useEffect(() => void (document.title = `${title} · jobmesh`), [title]);
  return html`<h1>${children ?? title}</h1>`;
}

/** A button that posts. With a `question` it asks first. */
export function Action({ path, question, label, children }) {
  const [error, setError] = useState("");
  const act = () => {
    if (!question || confirm(question)) post(path).then(() => setError(""), (failure) => setError(failure.message));
  };
  return html`
    <button class=${question ? "danger" : ""} aria-label=${label} onClick=${act}>${children}</button>
    ${error && html`<span class="problem" role="alert">${error}</span>`}`;
}

/** Each column has a `title`, a `cell` function and perhaps a `kind`, its class. A narrow window stacks the cells. */
export const Table = ({ label, columns, rows, rowKey, heading = (column) => column.title }) => html`
  <table aria-label=${label}>
    <thead>
      <tr>${columns.map((c) => html`<th scope="col" class=${c.kind} aria-sort=${c.sorted}>${heading(c)}</th>`)}</tr>
    </thead>
    <tbody>
      ${rows.map((row) => html`
        <tr key=${rowKey(row)}>
          ${columns.map((c) => html`<td class=${c.kind} data-title=${c.title}>${c.cell(row) || null}</td>`)}
        </tr>`)}
    </tbody>
  </table>`;

export const Legend = ({ states }) => html`
  <span class="legend">${states.map((state) => html`<span><i class=${tone(state)} />${state}</span>`)}</span>`;

/** A reference to put on an element, and that element's width. */
export function useWidth() {
  const element = useRef();
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const observer = new ResizeObserver(([entry]) => setWidth(Math.floor(entry.contentRect.width)));
    observer.observe(element.current);
    return () => observer.disconnect();
  }, []);
  return [element, width];
}

/** Calls `onSettled` with what was typed, once the typing pauses. */
export function TextFilter({ value, onSettled, ...attributes }) {
  const input = useRef(), timer = useRef(), latest = useRef();
  latest.current = onSettled;
  useEffect(() => {
    if (document.activeElement !== input.current) input.current.value = value ?? "";
  }, [value]);
  useEffect(() => () => clearTimeout(timer.current), []);
  const typed = () => {
    clearTimeout(timer.current);
    timer.current = setTimeout(() => latest.current(input.current.value), 250);
  };
  return html`<input ref=${input} type="search" onInput=${typed} ...${attributes} />`;
}
