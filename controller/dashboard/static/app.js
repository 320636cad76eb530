// The frame around the pages, and the choice of page by the address's fragment.

import { html, render, useEffect, useRef, useState } from "./vendor/preact.js";
import { useConnection, useGet } from "./api.js";
import { moment } from "./format.js";
import { History } from "./history.js";
import { Job } from "./job.js";
import { Overview } from "./overview.js";
import { Task } from "./task.js";

function page(path, query, info) {
  let match;
  if (path === "/") return html`<${Overview} query=${query} />`;
  if (path === "/history") return html`<${History} query=${query} />`;
  if ((match = path.match(/^\/jobs\/(\d+)\/tasks\/(\d+)$/))) {
    return html`<${Task} key=${path} job=${match[1]} number=${match[2]} info=${info} />`;
  }
  if ((match = path.match(/^\/jobs\/(\d+)(?:\/(graph|timeline))?$/))) {
    return html`<${Job} key=${match[1]} id=${match[1]} tab=${match[2] ?? "tasks"} query=${query} info=${info} />`;
  }
  return html`<p class="note">There is no such page. <a href="#/">Go to the overview.</a></p>`;
}

function Banner({ connection: { state, heard }, info }) {
  if (state === "refused") {
    return html`<strong>This page does not have the controller's token.</strong> Each start of a controller makes a new
      one. Open the address that it printed, or that <code>jobmesh dashboard</code> prints.`;
  }
  return html`<strong>Lost the controller.</strong>
    ${info?.standing === false && " It ends with the program that started it."}
    ${heard && ` This page shows how things stood at ${moment(heard)}.`} Trying again…`;
}

function App() {
  const [hash, setHash] = useState(location.hash);
  const connection = useConnection();
  const { data: info } = useGet("info", {}, { live: false });
  const main = useRef();
  const [, path, search] = (hash.slice(1) || "/").match(/^([^?]*)\??(.*)$/);
  useEffect(() => {
    addEventListener("hashchange", () => setHash(location.hash));
    addEventListener("keydown", (event) => {
      const box = document.querySelector("input[type=search]");
      if (event.key === "/" && box && !event.target.matches("input, select")) {
        event.preventDefault();
        box.focus();
      }
    });
  }, []);
  useEffect(() => {
    // The link that led here is gone, and the keyboard would start again from the top of the window.
    if (document.activeElement === document.body) main.current.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [path]);
  const link = (to, text) => html`<a href="#${to}" aria-current=${path === to && "page"}>${text}</a>`;
  return html`
    <header>
      <span class="brand"><img src="static/icon.svg" alt="" />jobmesh</span>
      <nav aria-label="Pages">${link("/", "Overview")}${link("/history", "History")}</nav>
      <span class="host">${info?.host}</span>
    </header>
    ${connection.state !== "up" && html`<p class="banner" role="alert"><${Banner} connection=${connection} info=${info} /></p>`}
    <main ref=${main} tabindex="-1" class=${connection.state === "up" ? "" : "stale"}>
      ${page(path, Object.fromEntries(new URLSearchParams(search)), info)}
    </main>`;
}

render(html`<${App} />`, document.getElementById("app"));
