import { drawShot, element, evidenceOf, shape } from "./draw.js";

const NOT_A_NUCLEUS = "not a nucleus";
const GRID_SIZE = 24;
const AHEAD = 4;
const $ = (id) => document.getElementById(id);

// The token leaves the address bar, where it could be copied or seen, but outlives a reload.
if (location.hash) sessionStorage.token = location.hash.slice(1);
history.replaceState(null, "", location.pathname);

const fetched = new Map();
let session;
let shown = []; // One nucleus, a grid of them, or none when all are decided.
let selected = 0;
let unsaved = []; // The grid as it was before each choice in it.
let lastRank = 0;
let isGrid = false;
let isBlind = sessionStorage.blind === "true";
let isBusy = false;

async function ask(path, body) {
  const headers = { Authorization: `Bearer ${sessionStorage.token}`, "Content-Type": "application/json" };
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(`api/${path}`, { headers, ...options }).catch(() => {
    throw new Error(`The server does not answer${body ? ", so that was NOT saved" : ""}. Start it again, and carry on here.`);
  });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error, { cause: response.status });
  return answer;
}

function nucleusAt(rank) {
  const path = `nuclei/${rank}${isGrid ? "?close" : ""}`;
  if (!fetched.has(path)) {
    fetched.set(path, ask(path));
    fetched.get(path).catch(() => fetched.delete(path));
    if (fetched.size > 8 * GRID_SIZE) fetched.delete(fetched.keys().next().value);
  }
  return fetched.get(path);
}

function forget(rank) {
  for (const suffix of ["", "?close"]) fetched.delete(`nuclei/${rank}${suffix}`);
}

const standing = (nucleus) => nucleus.pending ?? nucleus.decision ?? nucleus.label;
const evidence = (nucleus) => (isBlind ? null : nucleus.evidence);

function renderSingle(nucleus) {
  for (const name of ["close", "around", "map"]) drawShot($(name), nucleus, name);
  $("single").dataset.rank = nucleus.rank;
  $("place").textContent = `${(nucleus.rank + 1).toLocaleString()}. ${nucleus.place}`;
  $("label").textContent = nucleus.label;
  $("decision").textContent = nucleus.decision;
  $("yours").hidden = !nucleus.decision;
  $("evidence").replaceChildren(...(evidence(nucleus) ? evidenceOf(nucleus.evidence) : []));
}

function tile(nucleus, place) {
  const majority = evidence(nucleus)?.majority;
  const caption = element("figcaption", "", standing(nucleus), element("small", "", majority ? `panel: ${majority.label}` : ""));
  const figure = element("figure", "", drawShot(shape("svg"), nucleus, "close", 1.5), caption);
  figure.classList.toggle("selected", place === selected);
  figure.classList.toggle("changed", standing(nucleus) !== nucleus.label);
  figure.onclick = () => act(() => (selected = place));
  return figure;
}

function choice(key, label, nucleus) {
  const button = element("button", "", element("kbd", "", key.length === 1 ? key.toUpperCase() : "·"), ` ${label}`);
  button.dataset.key = key;
  button.setAttribute("aria-pressed", label === (nucleus.pending ?? nucleus.decision));
  return button;
}

function render() {
  const nucleus = shown[selected];
  $("single").hidden = isGrid || !nucleus;
  $("grid").hidden = !isGrid || !nucleus;
  $("finished").hidden = Boolean(nucleus);
  if (isGrid) $("grid").replaceChildren(...shown.map(tile));
  else if (nucleus) renderSingle(nucleus);
  if (isGrid) $("grid").children[selected]?.scrollIntoView({ block: "nearest" });
  const labels = nucleus ? [...nucleus.choices.entries(), ["x", NOT_A_NUCLEUS]] : [];
  $("choices").replaceChildren(...labels.map(([key, label]) => choice(String(key), label, nucleus)));
  $("accept").hidden = !evidence(nucleus ?? {})?.majority;
  $("keep").hidden = !nucleus;
  $("keep").lastChild.textContent = isGrid ? `Confirm all ${shown.length} as shown` : `Keep ${nucleus && standing(nucleus)}`;
  $("grid-switch").setAttribute("aria-pressed", isGrid);
  $("blind-switch").setAttribute("aria-pressed", isBlind);
  $("outline-switch").setAttribute("aria-pressed", !document.body.classList.contains("bare"));
  report(nucleus?.problem);
}

function report(problem) {
  $("problem").hidden = !problem;
  $("problem").textContent = problem ?? "";
}

async function refresh() {
  session = await ask("session");
  isBlind ||= session.blind;
  $("blind-switch").disabled = session.blind;
  $("title").textContent = session.title;
  $("reviewer").textContent = session.reviewer;
  Object.assign($("progress"), { max: session.total, value: session.decided });
  const [decided, total, changed] = [session.decided, session.total, session.changed].map((count) => count.toLocaleString());
  $("count").textContent = `${decided} of ${total} decided, ${changed} changed`;
  const others = Object.entries(session.reviewers).filter(([name]) => name !== session.reviewer);
  const pairs = session.agreement.map(
    ({ reviewers, both, same, kappa }) =>
      `${reviewers.join(" and ")} agree on ${same} of ${both}${kappa === null ? "" : ` (kappa ${kappa.toFixed(2)})`}`,
  );
  $("others").textContent = [...others.map(([name, count]) => `${name} has decided ${count}`), ...pairs].join(" · ");
}

async function show(ranks) {
  // Copies, so that an unconfirmed choice in the grid is never taken for a stored one.
  shown = (await Promise.all(ranks.map(nucleusAt))).map((nucleus) => ({ ...nucleus }));
  selected = 0;
  unsaved = [];
  lastRank = ranks[0] ?? lastRank;
}

async function showUndecided(from) {
  const size = isGrid ? GRID_SIZE : 1;
  const ranks = await ask(`undecided?from=${from}&count=${size + (isGrid ? size : AHEAD)}`);
  await show(ranks.slice(0, size));
  // One at a time, so that the next decision never waits behind them.
  ranks.slice(size).reduce((before, rank) => before.then(() => nucleusAt(rank)), Promise.resolve()).catch(() => {});
}

// Shows what another tab has decided, and keeps the choices made here.
async function catchUp() {
  fetched.clear();
  for (const nucleus of shown) nucleus.decision = (await nucleusAt(nucleus.rank)).decision;
  if (!isGrid) delete shown[0].pending;
  render();
}

async function save() {
  if (shown.some((nucleus) => nucleus.problem)) throw new Error("A nucleus that cannot be seen cannot be decided.");
  const labels = Object.fromEntries(shown.map((nucleus) => [nucleus.key, standing(nucleus)]));
  const seen = Object.fromEntries(shown.map((nucleus) => [nucleus.key, nucleus.decision]));
  await ask("decisions", { labels, seen, blind: isBlind }).catch(async (error) => {
    if (error.cause === 409) await catchUp();
    throw error;
  });
  for (const nucleus of shown) forget(nucleus.rank);
  $("saved").textContent = isGrid ? `Saved ${shown.length} nuclei.` : `Saved ${shown[0].rank + 1}: ${standing(shown[0])}.`;
  await showUndecided(shown.at(-1).rank + 1);
  refresh().catch(() => {});
}

const remember = () => unsaved.push({ place: selected, choices: shown.map((nucleus) => nucleus.pending) });

async function choose(label) {
  if (isGrid) remember();
  shown[selected].pending = label;
  if (isGrid) return move(1);
  const [nucleus] = shown;
  await save().finally(() => delete nucleus.pending);
}

async function takePanels() {
  if (!evidence(shown[0] ?? {})?.majority) return;
  if (!isGrid) return choose(shown[0].evidence.majority.label);
  remember();
  for (const nucleus of shown) nucleus.pending ??= nucleus.evidence.majority.label;
}

async function move(step) {
  if (isGrid && shown.length) return (selected = Math.min(Math.max(selected + step, 0), shown.length - 1));
  const rank = shown.length ? lastRank + Math.sign(step) : lastRank;
  await show([Math.min(Math.max(rank, 0), session.total - 1)]);
  if (rank + 1 < session.total) nucleusAt(rank + 1);
}

async function undo() {
  if (unsaved.length) {
    const { place, choices } = unsaved.pop();
    shown.forEach((nucleus, at) => (nucleus.pending = choices[at]));
    return (selected = place);
  }
  const ranks = await ask("undo", {});
  $("saved").textContent = ranks.length ? `Undone: ${ranks.length} decision${ranks.length > 1 ? "s" : ""}.` : "Nothing to undo.";
  if (!ranks.length) return;
  ranks.forEach(forget);
  isGrid = ranks.length > 1;
  await Promise.all([show(ranks), refresh()]);
}

async function switchGrid() {
  if (shown.some((nucleus) => nucleus.pending) && !confirm("Leave the grid without saving your choices in it?")) return;
  const rank = shown[selected]?.rank ?? lastRank;
  isGrid = !isGrid;
  await (isGrid ? showUndecided(rank) : show([rank]));
}

const columns = () => getComputedStyle($("grid")).gridTemplateColumns.split(" ").length;
const ACTIONS = {
  arrowright: () => move(1),
  n: () => move(1),
  arrowleft: () => move(-1),
  p: () => move(-1),
  arrowdown: () => isGrid && move(columns()),
  arrowup: () => isGrid && move(-columns()),
  enter: () => shown.length && save(),
  x: () => shown.length && choose(NOT_A_NUCLEUS),
  a: takePanels,
  u: undo,
  g: switchGrid,
  b: () => (sessionStorage.blind = isBlind = session.blind || !isBlind),
  o: () => document.body.classList.toggle("bare"),
};

function actionFor(key) {
  const label = /^\d+$/.test(key) && shown[selected]?.choices[key];
  return label ? () => choose(label) : ACTIONS[key.toLowerCase()];
}

// A key that comes while the last is still being handled is dropped: it would fall on a nucleus not yet seen.
async function act(action) {
  if (isBusy || !action) return;
  isBusy = document.body.ariaBusy = true;
  try {
    await action();
    render();
  } catch (error) {
    report(error.message);
  } finally {
    isBusy = document.body.ariaBusy = false;
  }
}

addEventListener("keydown", (event) => {
  const isUndo = (event.ctrlKey || event.metaKey) && event.key === "z";
  const action = isUndo ? undo : !(event.ctrlKey || event.metaKey || event.altKey) && actionFor(event.key);
  if (!action || (event.key === "Enter" && event.target.matches("button:focus-visible"))) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) act(action);
});
addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (event.detail) button?.blur();
  if (button) act(actionFor(button.dataset.key));
});
addEventListener("hashchange", () => location.reload());
addEventListener("beforeunload", (event) => shown.some((nucleus) => nucleus.pending) && event.preventDefault());
setInterval(() => refresh().catch(() => {}), 15000);
act(() => refresh().then(() => showUndecided(0)));
