// Answers are untrusted: they reach the page through textContent only.
const PAGE_SIZE = 10;
const OUTCOMES = {
  all: () => true,
  right: (before, after, score) => after[score],
  wrong: (before, after, score) => !after[score],
  unformatted: (before, after) => !after.inFormat,
  fixed: (before, after, score) => !before[score] && after[score],
  broken: (before, after, score) => before[score] && !after[score],
  misformatted: (before, after) => after.lenient && !after.strict,
  truncated: (before, after) => after.truncated,
  rescored: (before, after) => Boolean(after.newest),
};
const BY_A_SCORE = ["right", "wrong", "fixed", "broken"];
const OF_THE_RUN = ["arm", "seed", "epoch"];
const MENUS = [...OF_THE_RUN, "outcome", "score"];
const KEYS = [...MENUS, "search", "page", "problem", "section"];
const OF_THE_LIST = ["arm", "epoch", "outcome", "score", "search"]; // side by side, only the seed applies
const FOCUSABLE = "a, button, input, select, summary, h2";
const byId = (id) => document.getElementById(id);
const all = (selector) => [...document.querySelectorAll(selector)];
const chunks = all("script[data-epoch]");
const unpacked = new Map();

// What the reader asked for, as in the URL. The controls and the list are both drawn from it, so they cannot disagree.
// Without an epoch, each run is shown at its own last one.
let wanted = {};
let page = 1;
let pages = 1;
let placeInTheList = null; // the id that should stay on show when the run or the epoch changes
let latestRequest = 0;
let isRestoring = true;
let pendingNote;

function unpack(script) {
  if (!unpacked.has(script)) {
    const bytes = Uint8Array.from(atob(script.textContent), (char) => char.charCodeAt(0));
    unpacked.set(script, new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json());
  }
  return unpacked.get(script);
}

async function answersOf(script) {
  const names = ["id", "gold", "output", "strict", "lenient", "truncated", "inFormat"];
  const { arm, seed, epoch } = script.dataset;
  const rescored = (await unpack(byId("rescored"))).filter((row) => row[0] === arm && row[1] == seed && row[2] == epoch);
  const newest = new Map(rescored.map(([, , , id, strict, lenient]) => [id, { strict, lenient }]));
  return (await unpack(script)).map((row) => ({
    ...Object.fromEntries(names.map((name, column) => [name, row[column]])),
    newest: newest.get(row[0]),
  }));
}

function select(key) {
  const values = [...byId(key).options].map((option) => option.value);
  return (byId(key).value = values.includes(wanted[key]) ? wanted[key] : values.at(key === "epoch" ? -1 : 0));
}

// Offers the values that the chunks have for one key, and returns the chunks with the chosen value.
function narrow(candidates, key) {
  const having = (value) => candidates.filter((chunk) => chunk.dataset[key] === value);
  const values = [...new Set(candidates.map((chunk) => chunk.dataset[key]))];
  if (key !== "arm") values.sort((a, b) => a - b);
  const label = (value) => (key === "seed" ? withState(value, having(value)[0]) : value);
  byId(key).replaceChildren(...values.map((value) => new Option(label(value), value)));
  return having(select(key));
}

function withState(text, chunk) {
  return chunk.dataset.state ? `${text} (${chunk.dataset.state})` : text;
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function labelOf({ strict, lenient, inFormat = true }) {
  if (strict) return lenient ? "right" : "right by the strict score only";
  if (lenient) return "right, but wrongly formatted";
  return inFormat ? "wrong" : "wrong and out of format";
}

function side(epoch, answer) {
  const mark = labelOf(answer);
  const otherwise = answer.newest ? element("em", "", `The newest scorer reads it as ${labelOf(answer.newest)}.`) : "";
  const heading = `${epoch === "0" ? "Before training" : `Epoch ${epoch}`}: ${mark}${answer.truncated ? ", truncated" : ""}`;
  const look = answer.strict ? "right" : answer.lenient ? "misformatted" : "wrong";
  return element("div", look, element("b", "", heading), otherwise, element("pre", "", answer.output));
}

function statement(answer, questions) {
  const link = element("a", "problem", answer.id);
  link.href = addressOf({ ...chosenRun(), problem: answer.id });
  link.title = "All answers to this problem";
  return element("p", "", element("b", "", link, `, gold ${answer.gold}. `), questions[answer.id] ?? "");
}

function explain(outcome, score, epoch, pairs) {
  if (outcome !== "fixed" && outcome !== "broken") return "";
  const isFixed = outcome === "fixed";
  const [was, is] = isFixed ? ["Wrong", "right"] : ["Right", "wrong"];
  const rule = `${was} before training and ${is} at epoch ${epoch}, by the ${score} score.`;
  if (score === "lenient") return `${rule} It takes a right answer in any form.`;
  const count = pairs.filter(([before, after]) => (isFixed ? before : after).lenient).length;
  return `${rule} ${count} of these ${pairs.length} ${isFixed ? "already had" : "still have"} the right answer, in another form.`;
}

function whatIsNotThere(hasTheProblem) {
  const others = MENUS.filter((key) => wanted[key] && wanted[key] !== byId(key).value);
  return [
    ...Object.keys(wanted).filter((key) => !KEYS.includes(key)).map((key) => `A link has no '${key}'.`),
    ...others.map((key) => `There is no ${key} '${wanted[key]}' here, so this shows ${byId(key).value}.`),
    ...(wanted.problem && !hasTheProblem ? [`There is no problem '${wanted.problem}' here.`] : []),
  ].join(" ");
}

function matches(search, [before, after], questions) {
  const text = [after.id, questions[after.id] ?? "", before.output, after.output].join(" ").toLowerCase();
  return search.toLowerCase().split(/\s+/).every((word) => text.includes(word));
}

// Every arm's answers at every epoch, for the chosen seed, or else for the arm's first.
async function oneProblem(row, seed) {
  const arms = [...new Set(chunks.map((chunk) => chunk.dataset.arm))];
  const parts = arms.map(async (arm) => {
    const ofArm = chunks.filter((chunk) => chunk.dataset.arm === arm);
    const first = ofArm.find((chunk) => chunk.dataset.seed === seed) ?? ofArm[0];
    const ofRun = ofArm.filter((chunk) => chunk.dataset.seed === first.dataset.seed);
    ofRun.sort((a, b) => a.dataset.epoch - b.dataset.epoch);
    const sides = await Promise.all(ofRun.map(async (chunk) => side(chunk.dataset.epoch, (await answersOf(chunk))[row])));
    const heading = element("h3", "", withState(`${arm}, seed ${first.dataset.seed}`, first));
    const leftOut = Number(ofRun.at(-1).dataset.epoch) + 1 - ofRun.length;
    const gaps = leftOut ? element("p", "", `Epochs left out to keep this file small: ${leftOut}.`) : "";
    return [heading, gaps, element("div", "sides", ...sides)];
  });
  return (await Promise.all(parts)).flat();
}

function onePage(pairs, keepsThePlace) {
  pages = Math.max(1, Math.ceil(pairs.length / PAGE_SIZE));
  page = withinPages(parseInt(wanted.page) || 1);
  if (keepsThePlace && placeInTheList !== null) {
    page = withinPages(1 + Math.floor(pairs.filter(([answer]) => answer.id < placeInTheList).length / PAGE_SIZE));
    wanted = withoutBlanks({ ...wanted, page: page > 1 ? page : "" });
    remember("replaceState");
  }
  const skipped = (page - 1) * PAGE_SIZE;
  const shown = pairs.slice(skipped, skipped + PAGE_SIZE);
  if (!keepsThePlace) placeInTheList = page > 1 ? shown[0][0].id : null;
  const range = shown.length ? `${skipped + 1} to ${skipped + shown.length} of ` : "";
  for (const count of all(".count")) count.textContent = `${range}${pairs.length} problems`;
  // A disabled button would lose the keyboard's focus.
  for (const button of all(".previous")) button.setAttribute("aria-disabled", page === 1);
  for (const button of all(".next")) button.setAttribute("aria-disabled", page === pages);
  return shown;
}

function tellOfHiddenMatches(count) {
  const outcome = byId("outcome").selectedOptions[0].text;
  const text = `The outcome '${outcome}' hides ${count} ${count === 1 ? "problem" : "problems"} that the search finds.`;
  byId("hidden-matches").hidden = !count;
  byId("hidden-matches").firstChild.textContent = count ? text : "";
}

function describeState(state) {
  if (!state) return "";
  return `This run: ${state}.${state.includes("collapsed") ? " A collapse is judged on the dev problems." : ""}`;
}

async function show(keepsThePlace = false) {
  const request = ++latestRequest;
  const ofRun = narrow(narrow(chunks, "arm"), "seed");
  const [chosen] = narrow(ofRun, "epoch");
  const [outcome, score, { seed, epoch, state }] = [select("outcome"), select("score"), chosen.dataset];
  const start = ofRun.find((chunk) => chunk.dataset.epoch === "0");
  byId("score").disabled = !BY_A_SCORE.includes(outcome);
  byId("search").value = wanted.search ?? "";
  byId("answers").setAttribute("aria-busy", "true");
  const [before, after, questions] = await Promise.all([answersOf(start), answersOf(chosen), unpack(byId("questions"))]);
  const row = after.findIndex((answer) => answer.id === wanted.problem);
  const sideBySide = row < 0 ? null : await oneProblem(row, seed);
  if (request !== latestRequest) return;

  const found = after
    .map((answer, place) => [before[place], answer])
    .filter((pair) => matches(wanted.search ?? "", pair, questions));
  const pairs = found.filter((pair) => OUTCOMES[outcome](...pair, score));
  tellOfHiddenMatches(wanted.search && !sideBySide ? found.length - pairs.length : 0);
  const list = onePage(pairs, keepsThePlace).map(([first, last]) => {
    const sides = element("div", "sides", side("0", first), chosen === start ? "" : side(epoch, last));
    return element("article", "", statement(last, questions), sides);
  });
  byId("notice").textContent = whatIsNotThere(row >= 0);
  byId("state").textContent = sideBySide ? "" : describeState(state);
  byId("meaning").textContent = sideBySide ? "" : explain(outcome, score, epoch, pairs);
  byId("back").hidden = !sideBySide;
  for (const control of all(".previous, .next, .count")) control.hidden = Boolean(sideBySide);
  for (const key of OF_THE_LIST) byId(key).closest("label").hidden = Boolean(sideBySide);
  byId("answers").replaceChildren(
    ...(sideBySide ? [element("article", "", statement(after[row], questions), ...sideBySide)] : list),
  );
  byId("answers").setAttribute("aria-busy", "false");
}

function withinPages(number) {
  return Math.min(Math.max(number, 1), pages);
}

function withoutBlanks(choice) {
  return Object.fromEntries(Object.entries(choice).filter(([, value]) => value));
}

function addressOf(choice) {
  return `#${new URLSearchParams(withoutBlanks(choice))}`;
}

function chosenRun() {
  const known = Object.fromEntries(Object.entries(wanted).filter(([key]) => KEYS.includes(key)));
  return { ...known, arm: byId("arm").value, seed: byId("seed").value, section: "" };
}

// Each entry of the history holds the reader's place: how far down, which sections are open, and what has the focus.
function write(method, address) {
  const open = all("details").map((section) => section.open);
  const place = { scrolled: scrollY, open, focused: all(FOCUSABLE).indexOf(document.activeElement) };
  try {
    history[method](place, "", address);
  } catch {
    // A frame without an address of its own, as in Snakemake's report, has no history to write to.
  }
}

function notePlace() {
  clearTimeout(pendingNote);
  if (!isRestoring) write("replaceState", location.href);
}

// Browsers limit how often the history may be written.
function notePlaceSoon() {
  clearTimeout(pendingNote);
  pendingNote = setTimeout(notePlace, 150);
}

function remember(method) {
  if (method === "pushState") notePlace();
  write(method, addressOf(wanted));
}

function restore(place) {
  all("details").forEach((section, number) => (section.open = place.open[number]));
  all(FOCUSABLE)[place.focused]?.focus({ preventScroll: true });
  scrollTo(0, place.scrolled);
}

function ask(changes, { method = "pushState", keepsThePlace = false } = {}) {
  wanted = withoutBlanks({ ...chosenRun(), ...changes });
  remember(method);
  return show(keepsThePlace);
}

function choose(key) {
  const isLastEpoch = key === "epoch" && byId(key).selectedIndex === byId(key).length - 1;
  const changes = { [key]: isLastEpoch ? "" : byId(key).value };
  if (OF_THE_RUN.includes(key)) ask(changes, { keepsThePlace: true });
  else ask({ ...changes, page: "", problem: "" });
}

// The page moves at once, so that a second click before the list is drawn cannot pass the end.
async function turn(by, button) {
  if (withinPages(page + by) === page) return;
  await ask({ page: (page += by) });
  if (byId("below").contains(button)) reveal("browser", byId(by > 0 ? "next" : "previous"));
}

// The focus moves with the page, so that the next Tab goes on from what is shown.
function reveal(id, focused = byId(id)?.closest("summary") ?? byId(id)) {
  byId(id)?.closest("details")?.setAttribute("open", "");
  byId(id)?.scrollIntoView();
  focused?.focus({ preventScroll: true });
  notePlace();
}

function revealWhatIsWanted() {
  if (wanted.section) reveal(wanted.section);
  else reveal("browser", byId(byId("back").hidden ? "browser" : "back"));
}

function choiceIn(address) {
  const fragment = address.slice(1);
  return fragment.includes("=") ? Object.fromEntries(new URLSearchParams(fragment)) : withoutBlanks({ section: fragment });
}

async function followTheUrl() {
  const place = history.state;
  isRestoring = true;
  wanted = choiceIn(location.hash);
  await Promise.all([show(), ...[...document.images].map((image) => image.decode().catch(() => {}))]);
  isRestoring = false;
  if (place?.open) restore(place);
  else if (Object.keys(wanted).length) revealWhatIsWanted();
}

// A link of the contents keeps the filters. A count in a table, or a problem's id, brings its own.
async function follow(event) {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const linked = choiceIn(link.getAttribute("href"));
  wanted = link.closest("nav") ? { ...wanted, ...linked } : linked;
  remember("pushState");
  await show();
  revealWhatIsWanted();
}

for (const key of MENUS) byId(key).addEventListener("change", () => choose(key));
for (const button of all(".previous, .next")) {
  button.addEventListener("click", () => turn(button.className === "next" ? 1 : -1, button));
}
byId("search").addEventListener("input", () => {
  ask({ search: byId("search").value, page: "", problem: "" }, { method: wanted.search ? "replaceState" : "pushState" });
});
byId("back").addEventListener("click", () => ask({ problem: "" }).then(() => byId("next").focus()));
byId("all-outcomes").addEventListener("click", () => ask({ outcome: "", page: "" }).then(() => byId("search").focus()));
history.scrollRestoration = "manual"; // the browser's own comes before the list is drawn
addEventListener("scroll", notePlaceSoon);
addEventListener("toggle", notePlace, { capture: true });
addEventListener("beforeunload", notePlace);
addEventListener("click", follow);
addEventListener("popstate", followTheUrl);
addEventListener("beforeprint", () => all("details").forEach((section) => (section.open = true)));
followTheUrl();
