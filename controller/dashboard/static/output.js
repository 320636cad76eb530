// The end of an attempt's output, as it grows.

import { html, useLayoutEffect, useRef } from "./vendor/preact.js";
import { get, usePoll } from "./api.js";
import { size } from "./format.js";

const MOST_CHARACTERS = 200_000;

/** As a terminal would leave it, less the colours. Other control characters are shown by their symbols. */
function readable(text) {
  const overwritten = (line) => line.split("\r").findLast(Boolean) ?? "";
  return text
    .replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "")
    .split("\n").map(overwritten).join("\n")
    .replace(/[\0-\x08\x0b-\x1f]/g, (control) => String.fromCharCode(0x2400 + control.charCodeAt(0)));
}

class Transcript {
  runs = []; // each has a kind (a stream, or "gap") and text
  cursor = null;
  #streams = {};

  add({ stream, offset, base64 }) {
    const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
    // A decoder for each stream, since a character may be split between two pieces.
    const state = (this.#streams[stream] ??= { decoder: new TextDecoder(), offset: 0 });
    if (offset > state.offset) this.#append("gap", `… ${size(offset - state.offset)} of ${stream} left out …\n`);
    state.offset = offset + bytes.length;
    this.#append(stream, state.decoder.decode(bytes, { stream: true }));
  }

  finish() {
    for (const [stream, { decoder }] of Object.entries(this.#streams)) this.#append(stream, decoder.decode());
  }

  #append(kind, text) {
    if (!text) return;
    const joined = this.runs.at(-1)?.kind === kind ? this.runs.pop().text + text : text;
    this.runs = [...this.runs, { kind, text: joined }];
    let excess = this.runs.reduce((total, run) => total + run.text.length, -MOST_CHARACTERS);
    if (excess <= 0) return;
    const kept = this.runs.map((run) => {
      const rest = run.text.slice(Math.max(0, excess));
      excess -= run.text.length;
      return { ...run, text: rest };
    });
    this.runs = [{ kind: "gap", text: "… earlier output left out …\n" }, ...kept.filter((run) => run.text)];
  }
}

export function Output({ task, attempt, live, standing }) {
  const transcript = useRef(new Transcript()).current;
  const { data: runs, error } = usePoll(async () => {
    const asked = transcript.cursor;
    const { cursor, pieces } = await get(`jobs/${task.job}/tasks/${task.task}/output`, { after: asked });
    if (asked !== transcript.cursor) return transcript.runs; // An earlier question was answered meanwhile.
    pieces.filter((piece) => piece.attempt === attempt).forEach((piece) => transcript.add(piece));
    transcript.cursor = cursor < 0 ? null : cursor;
    if (!live) transcript.finish();
    return transcript.runs;
  }, attempt, { live, every: () => 500 });
  const box = useRef(), following = useRef(true);
  useLayoutEffect(() => {
    if (box.current && following.current) box.current.scrollTop = box.current.scrollHeight;
  }, [runs]);
  const scrolled = ({ target }) => (following.current = target.scrollHeight - target.scrollTop - target.clientHeight < 24);
  const nothing = task.files[1] ? `It goes to ${task.files[1]} on the node.`
    : live ? "None yet." : standing ? "None." : "None, or it is too old to have been kept.";
  return html`
    <section>
      <h2>Output ${attempt > 1 && html`<small>of attempt ${attempt}</small>`}
        ${runs?.some((run) => run.kind === "stderr") && html`<span class="legend"><span><i class="bad" />stderr</span></span>`}
      </h2>
      ${runs?.length
        ? html`<pre ref=${box} class="output" tabindex="0" aria-label="Output" onScroll=${scrolled}>${runs.map((run) => html`<${Run} run=${run} />`)}</pre>`
        : html`<p class="empty">${error ?? (runs ? nothing : "Loading…")}</p>`}
      ${standing && runs?.some((run) => run.kind === "gap") && html`<p class="foot"><span><code>jobmesh logs ${task.job}_${task.task}</code> prints all of it.</span></p>`}
    </section>`;
}

const Run = ({ run }) => html`<span class=${run.kind}>${(run.shown ??= readable(run.text))}</span>`;
