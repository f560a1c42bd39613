// Answers are untrusted: they reach the page through textContent only.
const PAGE_SIZE = 20;
const OUTCOMES = {
  all: () => true,
  fixed: (before, after, score) => !before[score] && after[score],
  broken: (before, after, score) => before[score] && !after[score],
  misformatted: (before, after) => after.lenient && !after.strict,
  truncated: (before, after) => after.truncated,
};
const CONTROLS = ["arm", "seed", "epoch", "outcome", "score"];
const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const chunks = all("script[data-epoch]");

// What the reader asked for, as in the URL. The controls and the list are both drawn from it, so they cannot disagree.
// Without an epoch, each run is shown at its own last one.
let wanted = {};
let page = 1;
let pages = 1;
let latestRequest = 0;

async function unpack(script) {
  const bytes = Uint8Array.from(atob(script.textContent), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function answersOf(script) {
  const rows = await unpack(script);
  return rows.map(([id, gold, output, strict, lenient, truncated]) => ({ id, gold, output, strict, lenient, truncated }));
}

function select(key) {
  const values = [...byId(key).options].map((option) => option.value);
  return (byId(key).value = values.includes(wanted[key]) ? wanted[key] : values.at(key === "epoch" ? -1 : 0));
}

// Offers the values that the chunks have for one key, and returns the chunks with the chosen value.
function narrow(candidates, key) {
  const values = [...new Set(candidates.map((chunk) => chunk.dataset[key]))];
  if (key !== "arm") values.sort((a, b) => a - b);
  byId(key).replaceChildren(...values.map((value) => new Option(value, value)));
  const chosen = select(key);
  return candidates.filter((chunk) => chunk.dataset[key] === chosen);
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function side(title, answer) {
  const right = answer.lenient ? "right" : "right by the strict score only";
  const mark = answer.strict ? right : answer.lenient ? "right, but wrongly formatted" : "wrong";
  const heading = `${title}: ${mark}${answer.truncated ? ", truncated" : ""}`;
  const look = answer.strict ? "right" : answer.lenient ? "misformatted" : "wrong";
  return element("div", look, element("b", "", heading), element("pre", "", answer.output));
}

function explain(outcome, score, epoch, pairs) {
  if (outcome !== "fixed" && outcome !== "broken") return "";
  const isFixed = outcome === "fixed";
  const [was, is] = isFixed ? ["Wrong", "right"] : ["Right", "wrong"];
  const rule = `${was} before training and ${is} at epoch ${epoch}, by the ${score} score.`;
  if (score === "lenient") return `${rule} It takes the right number in any form.`;
  const count = pairs.filter(([before, after]) => (isFixed ? before : after).lenient).length;
  return `${rule} ${count} of these ${pairs.length} ${isFixed ? "already had" : "still have"} the right number, in another form.`;
}

async function show() {
  const request = ++latestRequest;
  const ofRun = narrow(narrow(chunks, "arm"), "seed");
  const [chosen] = narrow(ofRun, "epoch");
  const [outcome, score, epoch] = [select("outcome"), select("score"), chosen.dataset.epoch];
  const start = ofRun.find((chunk) => chunk.dataset.epoch === "0");
  byId("score").disabled = outcome !== "fixed" && outcome !== "broken";
  byId("answers").setAttribute("aria-busy", "true");
  const [before, after, questions] = await Promise.all([answersOf(start), answersOf(chosen), unpack(byId("questions"))]);
  if (request !== latestRequest) return;

  const pairs = after.map((answer, row) => [before[row], answer]).filter((pair) => OUTCOMES[outcome](...pair, score));
  pages = Math.max(1, Math.ceil(pairs.length / PAGE_SIZE));
  page = withinPages(parseInt(wanted.page) || 1);
  const skipped = (page - 1) * PAGE_SIZE;
  const shown = pairs.slice(skipped, skipped + PAGE_SIZE);
  const range = shown.length ? `${skipped + 1} to ${skipped + shown.length} of ` : "";
  for (const count of all(".count")) count.textContent = `${range}${pairs.length} problems`;
  for (const button of all(".previous")) button.disabled = page === 1;
  for (const button of all(".next")) button.disabled = page === pages;
  byId("meaning").textContent = explain(outcome, score, epoch, pairs);
  byId("answers").replaceChildren(
    ...shown.map(([first, last]) =>
      element(
        "article",
        "",
        element("p", "", element("b", "", `${last.id}, gold ${last.gold}. `), questions[last.id] ?? ""),
        element("div", "sides", side("Before training", first), chosen === start ? "" : side(`Epoch ${epoch}`, last)),
      ),
    ),
  );
  byId("answers").setAttribute("aria-busy", "false");
}

function withinPages(number) {
  return Math.min(Math.max(number, 1), pages);
}

function remember(method, url) {
  try {
    history[method](wanted, "", url);
  } catch {
    // A frame without an address of its own, as in Snakemake's report, has no history to write to.
  }
}

function ask(changes) {
  const entries = Object.entries({ ...wanted, arm: byId("arm").value, seed: byId("seed").value, ...changes });
  wanted = Object.fromEntries(entries.filter(([, value]) => value));
  remember("pushState", `#${new URLSearchParams(wanted)}`);
  return show();
}

function choose(key) {
  const isLastEpoch = key === "epoch" && byId(key).selectedIndex === byId(key).length - 1;
  ask({ [key]: isLastEpoch ? "" : byId(key).value, page: "" });
}

// The page moves at once, so that a second click before the list is drawn cannot pass the end.
async function turn(by, button) {
  if (withinPages(page + by) === page) return;
  await ask({ page: (page += by) });
  if (byId("below").contains(button)) byId("browser").scrollIntoView();
}

// A link of the contents replaces the URL's fragment. Then the choice lives on in that entry of the history.
async function followTheUrl() {
  const linked = new URLSearchParams(location.hash.slice(1));
  const isLink = CONTROLS.some((key) => linked.has(key));
  const isFirstVisit = history.state === null;
  wanted = isLink ? Object.fromEntries(linked) : (history.state ?? wanted);
  remember("replaceState");
  await show();
  if (isLink && isFirstVisit) byId("browser").scrollIntoView();
}

for (const key of CONTROLS) byId(key).addEventListener("change", () => choose(key));
for (const button of all(".previous, .next")) {
  button.addEventListener("click", () => turn(button.className === "next" ? 1 : -1, button));
}
addEventListener("popstate", followTheUrl);
followTheUrl();
