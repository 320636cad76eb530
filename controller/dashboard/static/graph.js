// What waits for what: a box for each task, or for each rule when the job is large. dagre lays it out.

import * as dagre from "./vendor/dagre.js";
import { html, useMemo } from "./vendor/preact.js";
import { get, usePoll } from "./api.js";
import { count, plural, reason, ruleName, shorten, tone } from "./format.js";
import { Legend, Pending, countOf, fraction, jobLink, shares, taskLink } from "./parts.js";

const CHARACTER_WIDTH = 7.3;
const PADDING = 10;
const LONGEST_LABEL = 30;

function ruleState(rule) {
  return ["failed", "running", "waiting", "skipped", "cancelled"].find((state) => countOf(rule, state)) ?? "succeeded";
}

function ruleDetail(rule) {
  const state = ruleState(rule);
  return fraction(rule) + (["waiting", "succeeded"].includes(state) ? "" : `, ${count(countOf(rule, state))} ${state}`);
}

function boxes(job, graph) {
  const tasks = graph.tasks.map((task) => ({
    id: String(task.task),
    label: task.command,
    state: task.state,
    detail: task.state,
    hint: [task.command, reason(task)].filter(Boolean).join("\n"),
    link: taskLink(job, task.task),
  }));
  const rules = graph.rules.map((rule) => ({
    id: rule.rule,
    label: ruleName(rule.rule),
    state: ruleState(rule),
    detail: ruleDetail(rule),
    hint: ruleName(rule.rule),
    link: jobLink(job, { rule: rule.rule }),
    counts: rule,
  }));
  return [...tasks, ...rules];
}

/** By their places in the list, which keeps users' names from being used as keys. */
function layOut(vertices, edges) {
  const graph = new dagre.Graph().setGraph({ rankdir: "LR", nodesep: 10, edgesep: 6, ranksep: 44, marginx: 12, marginy: 12 });
  const places = new Map(vertices.map((vertex, at) => [vertex.id, `v${at}`]));
  for (const { id, label, counts } of vertices) {
    const characters = Math.max(Math.min(label.length, LONGEST_LABEL), counts ? 14 + 2.8 * String(counts.total).length : 11);
    graph.setNode(places.get(id), { width: characters * CHARACTER_WIDTH + 2 * PADDING, height: counts ? 58 : 42 });
  }
  // dagre stacks the last edge on top.
  for (const ends of [...edges].reverse()) {
    const [from, to] = ends.map((id) => places.get(String(id)));
    if (from && to) graph.setEdge(from, to, {});
  }
  dagre.layout(graph);
  return {
    ...graph.graph(),
    places: vertices.map((_, at) => graph.node(`v${at}`)),
    curves: graph.edges().map((edge) => curve(graph, edge)),
  };
}

function curve(graph, edge) {
  const [from, to] = [graph.node(edge.v), graph.node(edge.w)];
  if (from === to) {
    const [x, y] = [from.x + from.width / 2, from.y];
    return `M${x},${y - 10}C${x + 26},${y - 22} ${x + 26},${y + 22} ${x + 1},${y + 10}`;
  }
  const way = Math.sign(to.x - from.x);
  const bends = graph.edge(edge).points.slice(2, -2);
  const points = [{ x: from.x + (way * from.width) / 2, y: from.y }, ...bends, { x: to.x - (way * to.width) / 2, y: to.y }];
  const steps = points.slice(1).map(({ x, y }, at) => {
    const middle = (points[at].x + x) / 2;
    return `C${middle},${points[at].y} ${middle},${y} ${x},${y}`;
  });
  return `M${points[0].x},${points[0].y}${steps.join("")}`;
}

function Box({ vertex, place: { x, y, width, height } }) {
  const inner = width - 2 * PADDING;
  let filled = 0;
  const segment = ([state, share]) => {
    const [start, length] = [Math.min(filled, inner - 2), Math.max(2, share * inner)];
    filled += share * inner;
    return html`<rect class="fill ${tone(state)}" x=${PADDING + start} y="43" width=${length} height="6" />`;
  };
  return html`
    <a class="box ${tone(vertex.state)}" href=${vertex.link} aria-label="${vertex.label}: ${vertex.detail}">
      <g transform="translate(${x - width / 2},${y - height / 2})">
        <title>${vertex.hint}</title>
        <rect class="frame" width=${width} height=${height} rx="6" />
        <text class="code" x=${PADDING} y="17">${shorten(vertex.label, LONGEST_LABEL)}</text>
        <text class="detail" x=${PADDING} y="34">${vertex.detail}</text>
        ${vertex.counts && html`<rect class="track" x=${PADDING} y="43" width=${inner} height="6" />${shares(vertex.counts).map(segment)}`}
      </g>
    </a>`;
}

function Drawing({ vertices, edges }) {
  const shape = JSON.stringify([vertices.map((vertex) => [vertex.id, vertex.counts?.total.toString().length]), edges]);
  const layout = useMemo(() => layOut(vertices, edges), [shape]);
  const { width, height } = layout;
  return html`
    <div class="scroller" tabindex="0" role="group" aria-label="Dependency graph">
      <svg class="graph" viewBox="0 0 ${width} ${height}" style=${{ maxWidth: width, minWidth: width * 0.8 }}>
        <marker id="arrow" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto"><path d="M0 0 8 4 0 8z" /></marker>
        ${layout.curves.map((path) => html`<path class="edge" d=${path} marker-end="url(#arrow)" />`)}
        ${vertices.map((vertex, at) => html`<${Box} key=${vertex.id} vertex=${vertex} place=${layout.places[at]} />`)}
      </svg>
    </div>`;
}

function caption(graph) {
  if (!graph.dependent) return "No task of this job waits for another.";
  if (!graph.complete) return "Folded by rule. Still reading the dependencies…";
  return `${graph.folded ? "Folded by rule. " : ""}Arrows lead to what waits.`;
}

export function Graph({ job, live, query }) {
  const { data: graph, error } = usePoll(async (show) => {
    let found;
    do found = await get(`jobs/${job}/graph`, { fold: query.fold });
    while (!found.complete && show(found));
    return found;
  }, query.fold, { live });
  if (!graph) return html`<${Pending} error=${error} />`;
  const vertices = boxes(job, graph);
  return html`
    <div class="tools">
      <span>${caption(graph)} ${graph.other_rules > 0 && `${plural(graph.other_rules, "smaller rule")} left out.`}</span>
      ${(query.fold || !graph.folded) &&
        html`<a href="#/jobs/${job}/graph${query.fold ? "" : "?fold=1"}">${query.fold ? "Show each task" : "Fold by rule"}</a>`}
      <${Legend} states=${["succeeded", "running", "waiting", "failed", "skipped"]} />
    </div>
    ${vertices.length > 0 && html`<${Drawing} vertices=${vertices} edges=${graph.edges} />`}`;
}
