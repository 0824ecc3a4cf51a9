// The browser of pairs. Users' text enters the page only as text nodes, by way of `make`.
"use strict";

const byId = (id) => document.getElementById(id);
const { arms, lengths, entries, statuses } = JSON.parse(byId("data").textContent);
const filters = byId("filters").elements;
const PAGE = 20;
let sorted = { column: null, sign: 1 };
let page = 0;

const plain = (text) => text.replaceAll("␣", " ").replace(/\s+/g, " ").toLowerCase();
// A line break is shown as \n, and a search box makes a space of one that is pasted, or drops it.
const spellings = (text) => ["$&", " ", ""].map((gap) => plain(text.replace(/\\[nrt]/g, gap)));
for (const entry of entries) {
  entry.arm = arms[entry.arm];
  entry.steps = entry.steps.map(
    ([k, status, length, tokens, ids, margin, probability, echo, typed, remark]) => {
      const prompt = (tokens ?? []).join("");
      const text = [entry.id, entry.state + entry.target, prompt].flatMap(spellings).join("\n");
      return { k, status, length, tokens, ids, margin, probability, echo, typed, remark, prompt, text };
    },
  );
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

const number = (value) => (value === null ? "" : value.toFixed(2).replace("-", "−"));
const chance = (value) => (value === null ? "" : value < 0.001 ? value.toExponential(0) : value.toFixed(3));
const token = (text) => make("span", "token", text);
const tag = (text) => make("span", "tag", text);

function prompt(step) {
  if (!step.length) return [make("span", "faint", step.length === 0 ? "no prompt" : "")];
  if (!step.tokens) return [make("span", "faint", `${step.length} vector${step.length > 1 ? "s" : ""}`)];
  return [make("span", "exact tokens", ...step.tokens.map(token)), step.echo ? tag("echo") : ""];
}

function modelName(arm) {
  const dot = make("span", "dot");
  dot.style.background = arm.colour;
  return [dot, arm.model];
}

const result = (step, more = "") => make("span", step.status, statuses[step.status] + more);
const distinct = (name) => [...new Set(arms.map((arm) => arm[name]))];

// Each has a heading, a class, what it is sorted by, and what its cell holds.
const COLUMNS = [
  ["state", "state", (e) => e.state.trim(), (e) => [make("button", "exact", e.state || "(none)")]],
  ["target", "target", (e) => e.target, (e) => [make("span", "exact", token(e.target))]],
  ["model", "model", (e) => arms.indexOf(e.arm), (e) => modelName(e.arm)],
  ["method", "method", (e) => e.arm.method, (e) => [e.arm.method]],
  ["result", "result", (_, s) => (s.status === "reached" ? s.k : Number.MAX_VALUE),
    (_, s) => [result(s, s.status === "reached" ? ` at ${Math.min(s.k, filters.k.value)}` : "")]],
  ["prompt, or closest miss", "prompt", (_, s) => s.prompt, (_, s) => prompt(s)],
  ["margin", "number margin", (_, s) => s.margin, (_, s) => [number(s.margin)]],
  ["probability", "number probability", (_, s) => s.probability, (_, s) => [chance(s.probability)]],
].filter(([name]) => !["model", "method"].includes(name) || distinct(name).length > 1);

// What is known of a pair within k tokens. Its arm may have had other lengths than that.
function within(entry, k) {
  const last = entry.steps.at(-1);
  if (last.status === "reached" && last.length <= k) return last;
  const step = entry.steps.findLast((each) => each.k <= k);
  return step.k === k ? step : { ...step, status: "unsearched", length: null, margin: null, probability: null, echo: null };
}

function matching() {
  const [model, method, k, outcome, echo] = ["model", "method", "k", "outcome", "echo"].map((n) => filters[n].value);
  const wanted = plain(filters.search.value.trim());
  const found = [];
  for (const entry of entries) {
    const step = within(entry, Number(k));
    const reached = step.status === "reached", unsearched = step.status === "unsearched";
    const outcomes = { reached, prompted: reached && step.k > 0, unsearched, missed: !reached && !unsearched };
    if (
      (!model || entry.arm.model === model) && (!method || entry.arm.method === method) &&
      (!outcome || outcomes[outcome]) && (!echo || String(step.echo) === echo) &&
      step.text.includes(wanted)
    ) found.push({ entry, step, key: sorted.column?.[2](entry, step) ?? null });
  }
  // A row with no value comes last, whichever the direction.
  const order = (a, b) => (a === null) - (b === null) || sorted.sign * ((a > b) - (a < b));
  return sorted.column ? found.sort((a, b) => order(a.key, b.key)) : found;
}

function show(toPage = 0) {
  const found = matching();
  page = toPage;
  const first = page * PAGE, shown = found.slice(first, first + PAGE);
  byId("rows").replaceChildren(...shown.map(({ entry, step }) => {
    const row = make("tr", "", ...COLUMNS.map(([, kind, , cell]) => make("td", kind, ...cell(entry, step))));
    row.onclick = () => {
      if (history.state.pair === undefined) history.pushState(null, "");
      remember(entries.indexOf(entry));
      open(entry);
    };
    return row;
  }));
  byId("count").textContent = found.length
    ? `${first + 1}–${first + shown.length} of ${found.length.toLocaleString("en")}` : "No pair matches.";
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + PAGE >= found.length;
  COLUMNS.forEach((column, place) => {
    const order = sorted.sign > 0 ? "ascending" : "descending";
    byId("headings").children[place].ariaSort = column === sorted.column ? order : null;
  });
}

// The view stands in the browser's history, so that it outlives a reload. Pairs share one further
// entry, so that Back closes them. Its `pair` is null while none is open: to leave it by
// history.back() would take a moment, in which the next pair might be opened.
function remember(pair = history.state?.pair) {
  const choices = Object.fromEntries(new FormData(byId("filters")));
  history.replaceState({ choices, column: COLUMNS.indexOf(sorted.column), sign: sorted.sign, page, pair }, "");
}

function change(toPage = 0) {
  show(toPage);
  remember();
  if (byId("list").getBoundingClientRect().top < 0) byId("list").scrollIntoView();
}

function restore(kept) {
  for (const [name, value] of Object.entries(kept.choices)) filters[name].value = value;
  if (!filters.k.value) filters.k.value = lengths.at(-1); // The report has been written anew.
  sorted = { column: COLUMNS[kept.column] ?? null, sign: kept.sign };
  show(kept.page);
}

function followHistory() {
  remember();
  const entry = entries[history.state.pair];
  if (entry) open(entry);
  else byId("pair").close();
}

function open(entry) {
  const { arm } = entry, { k } = within(entry, Number(filters.k.value));
  const chosen = entry.steps.find((step) => step.k === k);
  byId("about").replaceChildren(...modelName(arm), ` · ${arm.method} · pair ${entry.id}`);
  byId("question").replaceChildren(entry.state, make("mark", "", entry.target));
  byId("unprompted").replaceChildren(
    ...(entry.says === null ? [] : ["With no prompt it writes ", make("span", "exact", token(entry.says)), ". "]),
    entry.rank === null ? "" : `The target's rank is ${entry.rank.toLocaleString("en")}, where 0 is the first choice.`,
  );
  const choose = (step) => {
    const lack = arm.lack ?? (entry.inputs && step.status !== "error" ? null : "This pair could not be run.");
    byId("replay-title").textContent = lack ? `No replay code. ${lack}` : `Replay at k = ${step.k}`;
    byId("code").hidden = byId("copy").hidden = Boolean(lack);
    byId("copy").textContent = "Copy";
    byId("code").textContent = lack ? "" :
      `${arm.opening}\nprompt = [${(step.ids ?? []).join(", ")}]\n${entry.inputs}\n${arm.closing}`;
  };
  const misses = entry.steps.filter((step) => step.status !== "reached" && step.length && step.margin !== null);
  const closest = misses.reduce((best, step) => (step.margin > best.margin ? step : best), misses[0]);
  byId("steps").replaceChildren(...entry.steps.map((step) => {
    const radio = Object.assign(make("input", ""), { type: "radio", name: "step", checked: step === chosen });
    radio.onchange = () => choose(step);
    const tags = [
      step === closest && "closest miss",
      step.status === "reached" && step.typed === false && "fails when typed",
      step.remark && (step.status === "error" ? step.remark : `answer: ${step.remark}`),
    ];
    const row = make("tr", "",
      make("td", "length", make("label", "", radio, ` k = ${step.k}`)),
      make("td", "result", result(step)),
      make("td", "prompt", ...prompt(step), ...tags.filter(Boolean).map(tag)),
      make("td", "number margin", number(step.margin)),
      make("td", "number probability", chance(step.probability)));
    row.onclick = () => radio.click();
    return row;
  }));
  choose(chosen);
  byId("pair").showModal();
}

for (const name of ["model", "method"]) {
  filters[name].append(...distinct(name).map((text) => new Option(text, text)));
  filters[name].parentNode.hidden = distinct(name).length < 2;
}
filters.k.append(...lengths.map((k) => new Option(k, k, true, true)));
byId("headings").append(...COLUMNS.map((column) => {
  const heading = make("th", column[1], make("button", "", column[0]));
  heading.onclick = () => {
    sorted = { column, sign: sorted.column === column ? -sorted.sign : 1 };
    change();
  };
  return heading;
}));
byId("filters").oninput = () => change();
byId("filters").onsubmit = (event) => event.preventDefault();
byId("previous").onclick = () => change(page - 1);
byId("next").onclick = () => change(page + 1);
byId("close").onclick = () => byId("pair").close();
byId("pair").onclose = () => {
  if (!byId("pair").open && history.state.pair !== undefined) remember(null);
};
byId("pair").onclick = (event) => {
  if (event.target === byId("pair")) byId("pair").close(); // on the backdrop
};
byId("copy").onclick = async () => {
  getSelection().selectAllChildren(byId("code")); // to copy by hand, if the browser refuses
  await navigator.clipboard?.writeText(byId("code").textContent).then(
    () => (byId("copy").textContent = "Copied"), () => {});
};
byId("examples").hidden = true;
byId("browser").hidden = false;
onpopstate = followHistory;
if (history.state) restore(history.state);
else show();
followHistory();
