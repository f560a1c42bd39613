// Answers are untrusted: they reach the page through textContent only.
const PAGE_SIZE = 20;
const OUTCOMES = {
  all: () => true,
  fixed: (before, after) => !before.strict && after.strict,
  broken: (before, after) => before.strict && !after.strict,
  misformatted: (before, after) => after.lenient && !after.strict,
  truncated: (before, after) => after.truncated,
};
const byId = (id) => document.getElementById(id);
const chunks = [...document.querySelectorAll("script[data-epoch]")];
let page = 0;
let latestRequest = 0;

async function unpack(script) {
  const bytes = Uint8Array.from(atob(script.textContent), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function answersOf(script) {
  const rows = await unpack(script);
  return rows.map(([id, gold, output, strict, lenient, truncated]) => ({ id, gold, output, strict, lenient, truncated }));
}

// Offers the values that the chunks have for one key, and returns the chunks with the chosen value.
function narrow(candidates, key) {
  const select = byId(key);
  const chosen = select.value;
  const values = [...new Set(candidates.map((chunk) => chunk.dataset[key]))];
  if (key !== "arm") values.sort((a, b) => a - b);
  select.replaceChildren(...values.map((value) => new Option(value, value)));
  select.value = values.includes(chosen) ? chosen : values.at(key === "epoch" ? -1 : 0);
  return candidates.filter((chunk) => chunk.dataset[key] === select.value);
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function side(title, answer) {
  const mark = answer.strict ? "right" : answer.lenient ? "right, but wrongly formatted" : "wrong";
  const heading = `${title}: ${mark}${answer.truncated ? ", truncated" : ""}`;
  const look = answer.strict ? "right" : answer.lenient ? "misformatted" : "wrong";
  return element("div", look, element("b", "", heading), element("pre", "", answer.output));
}

async function show() {
  const request = ++latestRequest;
  const ofRun = narrow(narrow(chunks, "arm"), "seed");
  const [chosen] = narrow(ofRun, "epoch");
  const start = ofRun.find((chunk) => chunk.dataset.epoch === "0");
  byId("answers").setAttribute("aria-busy", "true");
  const [before, after, questions] = await Promise.all([answersOf(start), answersOf(chosen), unpack(byId("questions"))]);
  if (request !== latestRequest) return;

  const pairs = after.map((answer, row) => [before[row], answer]).filter((pair) => OUTCOMES[byId("outcome").value](...pair));
  const shown = pairs.slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE);
  const range = shown.length ? `${page * PAGE_SIZE + 1} to ${page * PAGE_SIZE + shown.length} of ` : "";
  byId("count").textContent = `${range}${pairs.length} problems`;
  byId("previous").disabled = page === 0;
  byId("next").disabled = (page + 1) * PAGE_SIZE >= pairs.length;
  byId("answers").replaceChildren(
    ...shown.map(([first, last]) =>
      element(
        "article",
        "",
        element("p", "", element("b", "", `${last.id}, gold ${last.gold}. `), questions[last.id] ?? ""),
        element("div", "sides", side("Before training", first), chosen === start ? "" : side(`Epoch ${chosen.dataset.epoch}`, last)),
      ),
    ),
  );
  byId("answers").setAttribute("aria-busy", "false");
}

function turnTo(number) {
  page = number;
  show();
}

for (const id of ["arm", "seed", "epoch", "outcome"]) byId(id).addEventListener("change", () => turnTo(0));
byId("previous").addEventListener("click", () => turnTo(page - 1));
byId("next").addEventListener("click", () => turnTo(page + 1));
show();
