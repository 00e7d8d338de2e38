// The rollout browser. Text from a run reaches the page as text nodes only, never as HTML.

const GROUPS_A_PAGE = 4;
const SHOWN_AT_EACH_END = 400; // characters of a long completion

function showRollouts({ runs, snapshots }) {
  const control = Object.fromEntries(
    ["run", "source", "step", "verdict", "text", "count", "groups", "more-groups"].map((id) => [id, document.getElementById(id)]),
  );
  const groups = snapshots
    .flatMap(({ run, step, validation_set, groups }) => {
      const source = validation_set === null ? "Training" : `Validation: ${validation_set}`;
      return groups.map((group) => ({ ...group, run: runs[run].name, step, source }));
    })
    .sort((a, b) => b.step - a.step);
  let waiting = [];

  function showMore() {
    const style = { nameRun: runs.length > 1, fold: !control.text.value }; // a fold could hide what was searched for
    control.groups.append(...waiting.splice(0, GROUPS_A_PAGE).map((match) => groupCard(match, style)));
    control["more-groups"].hidden = !waiting.length;
  }

  function filter() {
    // Each menu offers only what the menus before it leave.
    let chosen = groups;
    for (const field of ["run", "source", "step"]) {
      offer(control[field], [...new Set(chosen.map((group) => String(group[field])))]);
      chosen = chosen.filter((group) => ["", String(group[field])].includes(control[field].value));
    }
    waiting = chosen
      .map((group) => ({ group, completions: matching(group, control.verdict.value, control.text.value) }))
      .filter((match) => match.completions.length);
    const completions = waiting.reduce((sum, match) => sum + match.completions.length, 0);
    control.count.textContent = groups.length
      ? `${counted(completions, "completion")} in ${counted(waiting.length, "group")}, newest first, from the run's sample.`
      : "No rollouts have been logged.";
    control.groups.replaceChildren();
    showMore();
  }

  document.querySelector(".filters").oninput = filter;
  control["more-groups"].onclick = showMore;
  filter();
}

function offer(select, values) {
  const previous = select.value;
  select.replaceChildren(new Option("All", ""), ...values.map((value) => new Option(value, value)));
  select.value = values.includes(previous) ? previous : "";
}

function matching(group, verdict, text) {
  const found = (where) => where.toLowerCase().includes(text.toLowerCase());
  const inPrompt = found(group.question) || found(group.origin);
  return group.completions.filter((each) => ["", verdictOf(each)].includes(verdict) && (inPrompt || found(each.text)));
}

function verdictOf({ right }) {
  return right === null ? "ungraded" : right ? "right" : "wrong";
}

function groupCard({ group, completions }, { nameRun, fold }) {
  const right = group.completions.filter((each) => each.right).length;
  const unseen = group.image_count - group.thumbnails.length;
  const images = group.thumbnails.map((jpeg, index) =>
    Object.assign(new Image(), { src: `data:image/jpeg;base64,${jpeg}`, alt: `Image ${index + 1} of the question` }),
  );
  const prompt = element("div", "prompt",
    element("h3", "", [nameRun && group.run, `Step ${group.step}`, group.source].filter(Boolean).join(" · ")),
    element("div", "images", ...images),
    unseen > 0 && element("p", "muted", `and ${counted(unseen, "more image")}`),
    element("p", "question", group.question),
    group.gold !== null && labelled("gold", "Gold", group.gold),
    element("p", "muted origin", `${right} of ${group.completions.length} right · ${group.origin}`),
  );
  const rows = completions.map((completion) => completionRow(completion, fold));
  return element("article", "card group", prompt, element("div", "completions", ...rows));
}

function completionRow(completion, fold) {
  const { answer, total, advantage, rewards, tokens, truncated, text } = completion;
  const verdict = verdictOf(completion);
  const parts = Object.entries(rewards).map(([name, value]) => `${name} ${score(value)}`);
  const facts = element("div", "facts",
    element("span", `badge ${verdict}`, verdict),
    answer === null ? element("span", "muted answer", "No answer found") : labelled("answer", "Answer", answer),
    labelled("reward", "Reward", score(total), element("span", "muted", ` (${parts.join(", ")})`)),
    advantage !== null && labelled("advantage", "Advantage", (advantage > 0 ? "+" : "") + score(advantage)),
    element("span", "muted", counted(tokens, "token")),
    truncated && element("span", "badge cut-off", "cut off"),
  );
  return element("div", `completion ${verdict}`, facts, element("pre", "", ...(fold ? folded(text) : [text])));
}

function folded(text) {
  const characters = [...text];
  if (characters.length < 3 * SHOWN_AT_EACH_END) return [text];
  const middle = characters.slice(SHOWN_AT_EACH_END, -SHOWN_AT_EACH_END);
  const button = element("button", "", `… ${counted(middle.length, "more character")} …`);
  button.onclick = () => button.replaceWith(middle.join(""));
  return [characters.slice(0, SHOWN_AT_EACH_END).join(""), button, characters.slice(-SHOWN_AT_EACH_END).join("")];
}

function labelled(className, label, value, ...rest) {
  return element("span", className, element("span", "muted", `${label} `), element("b", "", value), ...rest);
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children.filter((child) => child !== false));
  return node;
}

function score(value) {
  return value === null ? "n/a" : String(Math.abs(value) < 1 ? Number(value.toPrecision(2)) : Number(value.toFixed(2)));
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
