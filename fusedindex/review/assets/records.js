// The page of records. Its position is a pair's index, or `pairCount` for the summary.

const tables = document.querySelectorAll(".pair");
const progressButtons = document.querySelectorAll("#progress button");
const pairCount = tables.length;
const session = new Session(renderPage);

function renderPage() {
  const { position, values: answers } = session;
  const isSummary = position === pairCount;
  tables.forEach((table, index) => (table.hidden = index !== position));
  progressButtons.forEach((button, index) => {
    button.dataset.answer = answers.get(index) ?? "";
    button.ariaCurrent = String(index === position);
  });
  for (const button of document.querySelectorAll("footer [data-answer]")) {
    button.ariaPressed = String(answers.get(position) === button.dataset.answer);
    button.disabled = isSummary;
  }
  document.getElementById("previous").disabled = position === 0;
  document.getElementById("next").disabled = isSummary;
  document.getElementById("legend").hidden = isSummary;
  document.getElementById("summary").hidden = !isSummary;
  if (pairCount) renderSummary([...answers.values()]);
  return `${answers.size} of ${pairCount} answered`;
}

function renderSummary(answers) {
  const openCount = pairCount - answers.length;
  document.getElementById("summary-title").textContent = openCount
    ? `${openCount} ${openCount === 1 ? "pair has" : "pairs have"} no answer yet`
    : "Every pair has an answer";
  document.getElementById("summary-counts").textContent = ["match", "different", "unsure"]
    .map((name) => `${answers.filter((answer) => answer === name).length} ${name}`)
    .join(" · ");
}

/** Record `answer` for the visible pair, and go to the next one that has none. */
function answerPair(answer) {
  const { position, values: answers } = session;
  if (position === pairCount) return;
  let next = position + 1;
  while (answers.has(next)) next++;
  session.setValue(position, answer, next);
  scrollTo(0, 0);
}

function showPair(position) {
  session.moveTo(clampIndex(position, pairCount + 1));
  scrollTo(0, 0);
}

function saveAnswers() {
  const answers = [...session.values].sort(([first], [second]) => first - second);
  const lines = answers.map(([index, answer]) => data.answerLines[index][answer]);
  session.saveFile(data.initialLines + lines.join(""), "text/csv");
}

progressButtons.forEach((button, index) => button.addEventListener("click", () => showPair(index)));
bindShortcuts({
  y: () => answerPair("match"),
  n: () => answerPair("different"),
  u: () => answerPair("unsure"),
  z: () => session.undoEdit(),
  s: saveAnswers,
  arrowleft: () => showPair(session.position - 1),
  arrowright: () => showPair(session.position + 1),
});
session.refreshPage();
