// When each attempt ran, in a lane for each node. Lost nodes are shaded, and an arrow follows each task that moved.

import { html, useMemo, useState } from "./vendor/preact.js";
import { now, useGet } from "./api.js";
import { count, duration, shorten, timeOfDay, tone } from "./format.js";
import { Legend, Pending, taskLink, useWidth } from "./parts.js";

const AXIS_HEIGHT = 24;
const LANE_PADDING = 7;
const TICK_SECONDS = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400];
const MISSING = ["lost", "away"];
const endOf = (attempt) => attempt.started + attempt.seconds;

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) (groups.get(keyOf(item)) ?? groups.set(keyOf(item), []).get(keyOf(item))).push(item);
  return groups;
}

/** Gives each attempt the first row of its node's lane that is free when it starts. */
function stack(attempts, slots) {
  const rowEnds = [];
  const rows = attempts.map((attempt) => {
    // Starts are reckoned from reports, so neighbours in a slot may seem to overlap a little.
    let row = rowEnds.findIndex((end) => end <= attempt.started + Math.min(0.05, attempt.seconds / 4));
    if (row < 0) row = rowEnds.length < slots ? rowEnds.length : rowEnds.indexOf(Math.min(...rowEnds));
    rowEnds[row] = endOf(attempt);
    return row;
  });
  return [rows, Math.max(1, rowEnds.length)];
}

function arrange({ attempts, nodes }, [from, to], left, width) {
  const x = (time) => left + Math.min(1, Math.max(0, (time - from) / (to - from))) * (width - left - 10);
  const byNode = groupBy([...attempts].sort((a, b) => a.started - b.started), (attempt) => attempt.node);
  const names = [...byNode.keys()].sort(new Intl.Collator(undefined, { numeric: true }).compare);
  const lanes = [], bars = [];
  let top = AXIS_HEIGHT;
  for (const name of names) {
    const node = nodes.find((found) => found.name === name);
    const shown = byNode.get(name).filter((attempt) => attempt.started <= to && endOf(attempt) >= from);
    const [rows, rowCount] = stack(shown, node?.slots || Infinity);
    const pitch = Math.min(20, (names.length > 12 ? 24 : 120) / rowCount);
    shown.forEach((attempt, at) => bars.push({
      ...attempt,
      x: x(attempt.started),
      y: top + LANE_PADDING + rows[at] * pitch,
      width: Math.max(tone(attempt.state) === "good" ? 1.5 : 3, x(endOf(attempt)) - x(attempt.started) - 1),
      height: Math.max(1, pitch * 0.85),
    }));
    // A node that joined is forgotten once it is lost, so only its last attempt tells of that.
    const last = byNode.get(name).at(-1);
    const lostAt = node ? MISSING.includes(node.state) && now() - node.heartbeat_age : last.state === "lost" && endOf(last);
    const height = Math.max(38, rowCount * pitch + 2 * LANE_PADDING);
    lanes.push({ name, top, height, state: node?.state ?? "lost", lostAt: lostAt && lostAt <= to && lostAt });
    top += height;
  }
  return { x, lanes, bars, height: top };
}

function ticks([from, to], most) {
  const step = TICK_SECONDS.find((seconds) => (to - from) / seconds <= most) ?? Math.ceil((to - from) / most / 86400) * 86400;
  const zone = new Date().getTimezoneOffset() * 60;
  const first = Math.ceil((from - zone) / step);
  return Array.from({ length: Math.floor((to - zone) / step) - first + 1 }, (_, at) => {
    const time = (first + at) * step + zone;
    const date = new Date(Math.round(time * 1000));
    const fraction = step < 1 ? `.${String(date.getMilliseconds()).padStart(3, "0")}` : "";
    return [time, step < 86400 ? timeOfDay(date / 1000) + fraction : date.toLocaleDateString()];
  });
}

const describe = (bar) => `Task ${bar.task}, attempt ${bar.attempt} on ${bar.node}: ${bar.state}, ${duration(bar.seconds)}`;

/** One path for each colour: a thousand elements would cost the browser more than the mesh spends on them. */
function Bars({ bars }) {
  const byTone = groupBy(bars, (bar) => tone(bar.state));
  const outline = ({ x, y, width, height }) => `M${x.toFixed(1)},${y.toFixed(1)}h${width.toFixed(1)}v${height.toFixed(1)}H${x.toFixed(1)}z`;
  return ["good", "off", "busy", "warn", "bad"].map((name) => html`<path class="fill ${name}" d=${(byTone.get(name) ?? []).map(outline).join("")} />`);
}

function Move({ job, lost, bars }) {
  const next = bars.find((bar) => bar.task === lost.task && bar.attempt === lost.attempt + 1);
  const [x, y] = [lost.x + lost.width, lost.y + lost.height / 2];
  const label = `Task ${lost.task} was lost with ${lost.node}${next ? `, and moved to ${next.node}` : ""}`;
  const toY = next && next.y + next.height / 2;
  return html`
    <a class="move" href=${taskLink(job, lost.task)} aria-label=${label}>
      <title>${label}</title>
      ${next && html`<path class="edge" d="M${x},${y}C${x + 24},${y} ${next.x - 24},${toY} ${next.x},${toY}" marker-end="url(#arrow)" />`}
      <circle cx=${x} cy=${y} r="7" />
      <path class="cross" d="M${x - 3},${y - 3}l6,6m0,-6l-6,6" />
    </a>`;
}

function Chart({ job, data, span, width, onZoom }) {
  const left = width < 600 ? 70 : 130;
  const { x, lanes, bars, height } = useMemo(() => arrange(data, span, left, width), [data, ...span, width]);
  const drawn = useMemo(() => html`<${Bars} bars=${bars} />`, [bars]);
  const [pointer, setPointer] = useState(null);
  const [dragFrom, setDragFrom] = useState(null);
  const place = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    return { x: Math.max(left, event.clientX - box.left), y: event.clientY - box.top };
  };
  const barAt = (at) => bars.findLast((bar) => at.x >= bar.x - 2 && at.x <= bar.x + bar.width + 2 && at.y >= bar.y && at.y <= bar.y + bar.height);
  const timeAt = (position) => span[0] + ((position - left) / (x(span[1]) - left)) * (span[1] - span[0]);
  const release = (event) => {
    const at = place(event);
    if (dragFrom != null && Math.abs(at.x - dragFrom) > 8) onZoom(timeAt(Math.min(at.x, dragFrom)), timeAt(Math.max(at.x, dragFrom)));
    else if (dragFrom != null && barAt(at)) location.assign(taskLink(job, barAt(at).task));
    setDragFrom(null);
  };
  const hovered = pointer && barAt(pointer);
  return html`
    <svg class="timeline ${hovered ? "pointing" : ""}" width=${width} height=${height} role="group" aria-label="Timeline"
      onPointerDown=${(event) => event.button || setDragFrom(place(event).x)} onPointerUp=${release}
      onPointerMove=${(event) => setPointer(place(event))} onPointerLeave=${() => (setPointer(null), setDragFrom(null))}>
      <marker id="arrow" viewBox="0 0 8 8" refX="7" refY="4" markerWidth="5" markerHeight="5" orient="auto"><path d="M0 0 8 4 0 8z" /></marker>
      ${ticks(span, (width - left) / 110).map(([time, text]) => html`
        <path class="grid" d="M${x(time)},${AXIS_HEIGHT - 4}V${height}" />
        ${x(time) < width - 40 && html`<text class="detail" x=${x(time)} y="14" text-anchor="middle">${text}</text>`}`)}
      ${lanes.map((lane) => html`
        <g key=${lane.name} class="lane">
          <path class="grid" d="M0,${lane.top}H${width}" />
          <text x="12" y=${lane.top + 18}><title>${lane.name}</title>${shorten(lane.name, Math.floor((left - 14) / 7.5))}</text>
          ${lane.lostAt && html`
            <text class="detail absent" x="12" y=${lane.top + 32}>${lane.state}</text>
            <rect class="absence" x=${x(lane.lostAt)} y=${lane.top} width=${width - x(lane.lostAt)} height=${lane.height} />`}
        </g>`)}
      ${drawn}
      ${bars.filter((bar) => bar.state === "lost").map((bar) => html`<${Move} key="${bar.task}.${bar.attempt}" job=${job} lost=${bar} bars=${bars} />`)}
      ${dragFrom != null && pointer && html`
        <rect class="selection" x=${Math.min(dragFrom, pointer.x)} y="0" width=${Math.abs(pointer.x - dragFrom)} height=${height} />`}
    </svg>
    <p class="foot">${hovered ? describe(hovered) : "Drag across a span to zoom in. Click a bar to open its task."}</p>`;
}

export function Timeline({ job, live }) {
  const [zooms, setZooms] = useState([]);
  const { span: zoomed, first, last } = zooms.at(-1) ?? {};
  const { data, error } = useGet(`jobs/${job}/timeline`, { first, last }, { live, every: ({ stride }) => (stride > 1 ? 4000 : 2000) });
  const [box, width] = useWidth();
  const attempts = data?.attempts ?? [];
  const start = Math.min(...attempts.map((attempt) => attempt.started));
  const span = zoomed ?? [start, Math.max(start + 0.001, ...attempts.map(endOf))];
  const middle = (span[0] + span[1]) / 2;
  const zoom = (from, to) => {
    if (to - from < 0.001) return;
    // Of a sample, ask for just the tasks that may lie in the span, and so for more of them.
    const tasksWhere = (test) => attempts.filter(test).map((attempt) => attempt.task);
    const low = Math.min(...tasksWhere((attempt) => endOf(attempt) >= from)) - data.stride;
    const high = Math.max(...tasksWhere((attempt) => attempt.started <= to)) + data.stride;
    const tasks = data.stride > 1 && low <= high ? { first: Math.max(0, low), last: high } : { first, last };
    setZooms([...zooms, { span: [from, to], ...tasks }]);
  };
  return html`
    <div class="tools">
      <button disabled=${!attempts.length} onClick=${() => zoom(span[0], middle)}>Earlier half</button>
      <button disabled=${!attempts.length} onClick=${() => zoom(middle, span[1])}>Later half</button>
      <button disabled=${!zooms.length} onClick=${() => setZooms(zooms.slice(0, -1))}>Zoom out</button>
      ${data?.stride > 1 && html`<span>One task in ${count(data.stride)} is drawn. Zoom in for more.</span>`}
      <${Legend} states=${["succeeded", "running", "failed", "lost", "cancelled"]} />
    </div>
    <div ref=${box}>
      ${!data ? html`<${Pending} error=${error} />`
        : !attempts.length ? html`<p class="empty">No task has started.</p>`
        : width > 0 && html`<${Chart} job=${job} data=${data} span=${span} width=${width} onZoom=${zoom} />`}
    </div>`;
}
