// Talking to the controller: the token, requests, and asking again while the page is in view.

import { useLayoutEffect, useReducer, useState } from "./vendor/preact.js";

const PATIENCE_MS = 6000;
// A page rests this many times as long as the controller spent on its last question, so that watching costs little.
const REST_FACTOR = 100;
const LONGEST_REST_MS = 30000;
// At such a rate the mesh is short of CPU, and a browser on its machine takes that from the tasks.
const BUSY_TASKS_PER_SECOND = 500;
const BUSY_REST_MS = 2500;

// Local storage belongs to one port, where a cookie would go to every port of the host.
const given = new URLSearchParams(location.search).get("token");
if (given) {
  localStorage.setItem("token", given);
  history.replaceState(null, "", location.pathname + location.hash);
}

const events = new EventTarget();
let connection = { state: "up", heard: null };
let clockOffset = 0;
let spentMs = 0;
let leastRestMs = 0;

/** The controller's time, which the browser's may differ from. */
export const now = () => Date.now() / 1000 + clockOffset;

function report(state) {
  const changed = state !== connection.state;
  connection = { state, heard: state === "up" ? now() : connection.heard };
  if (changed) events.dispatchEvent(new Event("connection"));
  if (changed && state === "up") events.dispatchEvent(new Event("refresh"));
}

export function useConnection() {
  const [, update] = useReducer((count) => count + 1, 0);
  useLayoutEffect(() => events.addEventListener("connection", update), []);
  return connection;
}

class Unanswered extends Error {}

export function withQuery(path, options) {
  const query = new URLSearchParams(Object.entries(options).filter(([, value]) => value != null)).toString();
  return query ? `${path}?${query}` : path;
}

async function request(method, path) {
  const silence = setTimeout(report, PATIENCE_MS, "lost");
  let response, body;
  try {
    const headers = { Authorization: `Bearer ${localStorage.getItem("token") ?? ""}` };
    response = await fetch(`api/${path}`, { method, headers, signal: AbortSignal.timeout(10 * PATIENCE_MS) });
    body = await response.json();
  } catch {
    report("lost");
    throw new Unanswered("the controller did not answer");
  } finally {
    clearTimeout(silence);
  }
  clockOffset = Number(response.headers.get("Jobmesh-Time")) - Date.now() / 1000;
  spentMs += Number(response.headers.get("Server-Timing")?.split("dur=")[1] ?? 0);
  leastRestMs = Number(response.headers.get("Jobmesh-Rate")) > BUSY_TASKS_PER_SECOND ? BUSY_REST_MS : 0;
  report(response.status === 401 ? "refused" : "up");
  if (response.status === 401) throw new Unanswered("the controller does not know this page's token");
  if (!response.ok) throw new Error(body.error);
  return body;
}

export const get = (path, options = {}) => request("GET", withQuery(path, options));

export async function post(path) {
  const answer = await request("POST", path);
  events.dispatchEvent(new Event("refresh"));
  return answer;
}

/**
 * Calls `load` at once, and again whenever `key` changes or an action was taken; while `live`, also every so often.
 * `every` gives the least pause after an answer, in milliseconds.
 * `load` is given a function that shows a partial result, and returns whether that is still wanted.
 */
export function usePoll(load, key, { live = true, every = () => 1000 } = {}) {
  const [result, setResult] = useState({});
  useLayoutEffect(() => {
    let timer, wanted = true, busy = false, stale = false;
    const show = (data) => (wanted && setResult({ data, key }), wanted);
    async function ask() {
      clearTimeout(timer);
      stale = busy;
      if (busy) return;
      const spentBefore = spentMs;
      let again = live, data;
      busy = true;
      try {
        show((data = await load(show)));
      } catch (error) {
        if (error instanceof Unanswered) again = true;
        else if (wanted) setResult({ error: error.message, key });
      }
      busy = false;
      const earned = Math.min(LONGEST_REST_MS, REST_FACTOR * (spentMs - spentBefore));
      const rest = Math.max(data ? every(data) : 1000, earned, leastRestMs);
      if (wanted && (stale || (again && !document.hidden))) timer = setTimeout(ask, stale ? 0 : rest);
    }
    const shown = () => document.hidden || ask();
    events.addEventListener("refresh", ask);
    document.addEventListener("visibilitychange", shown);
    ask();
    return () => {
      wanted = false;
      clearTimeout(timer);
      events.removeEventListener("refresh", ask);
      document.removeEventListener("visibilitychange", shown);
    };
  }, [key, live]);
  return result;
}

export const useGet = (path, options = {}, pace = {}) =>
  usePoll(() => get(path, options), withQuery(path, options), pace);
