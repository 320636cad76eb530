// Numbers, times and states as people read them.

const counter = new Intl.NumberFormat();
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const calendar = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

export const count = (number) => counter.format(number);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const ruleName = (rule) => rule || "tasks";
export const shorten = (text, most) => (text.length <= most ? text : `${text.slice(0, most - 1)}…`);

export function duration(seconds) {
  if (seconds == null) return "";
  if (seconds < 0.01) return `${Math.max(0, seconds * 1000).toFixed(1)} ms`;
  if (seconds < 1) return `${Math.floor(seconds * 1000)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  const [whole, minutes, hours] = [1, 60, 3600].map((unit) => Math.floor(seconds / unit));
  if (!minutes) return `${whole} s`;
  if (!hours) return `${minutes} min ${whole % 60} s`;
  return hours < 48 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

export function size(bytes) {
  if (!bytes) return "";
  const power = Math.min(4, Math.floor(Math.log2(bytes) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const timeOfDay = (seconds) => clock.format(seconds * 1000);

export function moment(seconds) {
  if (seconds == null) return "";
  const today = new Date(seconds * 1000).toDateString() === new Date().toDateString();
  return (today ? clock : calendar).format(seconds * 1000);
}

const TONES = {
  good: ["succeeded", "up"],
  busy: ["running"],
  idle: ["waiting", "held", "connecting", "on demand"],
  warn: ["lost", "away", "suspended", "unknown", "draining", "drained", "benched"],
  off: ["cancelled", "skipped"],
};

/** The class that colours a state. Every way to fail is "bad". */
export const tone = (state) => Object.keys(TONES).find((name) => TONES[name].includes(state)) ?? "bad";

export const hasEnded = (task) => !["running", "waiting", "suspended", "unknown"].includes(task.state);

/** What the controller says of a task or an attempt, with the exit status if that is what it failed by. */
export function reason({ state, code, why }) {
  const status = state !== "failed" || why.startsWith("it raised") ? "" : code < 0 ? `killed by signal ${-code}` : `exit status ${code}`;
  return [status, why].filter(Boolean).join("; ");
}

export function timeLeft(job) {
  if (job.seconds_left == null) return "";
  return `${job.sealed ? "" : "≥ "}${job.seconds_left < 10 ? `${Math.ceil(job.seconds_left)} s` : duration(job.seconds_left)}`;
}
