// The rollout browser: its filters, and which groups they leave.

const GROUPS_PER_PAGE = 4;
const MENUS = ["run", "source", "step"];
const FILTERS = [...MENUS, "verdict", "text"];

function showRollouts({ runs, snapshots, rows }) {
  const control = Object.fromEntries(
    [...FILTERS, "clear", "count", "sample", "groups", "more-groups"].map((id) => [id, document.getElementById(id)]),
  );
  const sampled = snapshots.flatMap((snapshot) => {
    const { run, step, validation_set } = snapshot;
    const validation = validation_set !== null;
    const source = ({ task }) => (validation ? `Validation: ${validation_set}` : task ? `Training: ${task}` : "Training");
    return snapshot.groups.map((group) => ({ ...group, run: runs[run].name, step, source: source(group), validation, snapshot }));
  });
  const identity = ({ run, source, step, origin }) => JSON.stringify([run, source, step, origin]);
  const whole = new Set(sampled.map(identity));
  const others = rows.flatMap((set) => briefGroups(set, runs[set.run].name)).filter((group) => !whole.has(identity(group)));
  const groups = [...sampled, ...others].sort((a, b) => b.step - a.step);
  const nameRun = runs.length > 1;
  let choices = {}; // the filters' values, `followed`: a question's key, `first`: its run, and `place`: its card's

  // The controls and the list are both drawn from `choices`, which is kept in the history for Back and Reload.
  function show(next) {
    choices = next;
    control.groups.replaceChildren();
    control["more-groups"].hidden = true;
    const chosen = setControls();
    if (choices.followed) showHistory();
    else showMatches(chosen);
  }

  function setControls() {
    let chosen = groups;
    for (const field of FILTERS) {
      // Each menu offers only what the menus before it leave.
      if (MENUS.includes(field)) offer(control[field], [...new Set(chosen.map((group) => String(group[field])))], choices[field]);
      else if (control[field].value !== (choices[field] ?? "")) control[field].value = choices[field] ?? "";
      if (MENUS.includes(field)) chosen = chosen.filter((group) => ["", String(group[field])].includes(control[field].value));
      if (field === "source" && !control.source.value) chosen = chosen.filter((group) => !group.brief);
      control[field].disabled = Boolean(choices.followed);
    }
    control.clear.textContent = choices.followed ? "Back to the list" : "Clear filters";
    control.clear.disabled = !choices.followed && FILTERS.every((field) => !control[field].value);
    return chosen;
  }

  function showMatches(chosen) {
    const search = control.text.value ? new RegExp(`(${control.text.value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu") : null;
    const matches = chosen
      .map((group) => [group, matching(group, control.verdict.value, search)])
      .filter(([, completions]) => completions.length);
    const completions = matches.reduce((sum, [, each]) => sum + each.length, 0);
    const showMore = () => {
      const shown = control.groups.childElementCount;
      const page = matches.slice(shown, shown + GROUPS_PER_PAGE);
      control.groups.append(...page.map((match) => groupCard(...match, { nameRun, search, follow })));
      control["more-groups"].hidden = shown + page.length === matches.length;
      control.count.textContent = matches.length
        ? `Showing ${shown + page.length} of ${counted(matches.length, "group")} (${counted(completions, "completion")}), newest first.`
        : groups.length ? "Nothing matches these filters." : "No rollouts have been logged.";
    };
    control["more-groups"].onclick = showMore;
    control.sample.textContent = describeSample(chosen.filter((group) => !group.brief));
    if (others.length) control.sample.append(" Choose a validation set under From for the answer to each of its rows.");
    do showMore();
    while (control.groups.childElementCount <= choices.place && !control["more-groups"].hidden);
    control.groups.children[choices.place]?.querySelector(".follow")?.focus();
  }

  function showHistory() {
    const found = groups.filter((group) => questionKey(group) === choices.followed).reverse();
    const names = new Set([choices.first, ...runs.map(({ name }) => name)]);
    const histories = [...names].map((name) => found.filter((group) => group.run === name)).filter((each) => each.length);
    control.groups.append(...histories.map((each) => historyCard(each, { nameRun })));
    control.count.textContent = "One question at each validation that the run log kept, oldest first.";
    control.sample.textContent = "";
  }

  function choose(next) {
    history.replaceState(next, "");
    show(next);
  }

  function follow(group, pressed) {
    const place = [...control.groups.children].indexOf(pressed.closest(".group"));
    history.replaceState({ ...choices, place }, "");
    history.pushState({ ...choices, place, followed: questionKey(group), first: group.run }, "");
    show(history.state);
    control.clear.focus();
    document.getElementById("rollouts").scrollIntoView();
  }

  const form = document.querySelector(".filters");
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = () => choose(Object.fromEntries(FILTERS.map((field) => [field, control[field].value])));
  control.clear.onclick = () => choose(choices.followed ? { ...choices, followed: null } : {});
  // A link to another section makes a history entry with no state, and should not clear the filters.
  onpopstate = ({ state }) => (state ? show(state) : history.replaceState(choices, ""));
  choose(history.state ?? {});
}

// The rows of a validation set as groups with no pictures, and in place of the completions their answer.
function briefGroups({ validation_set, asked, steps }, run) {
  const shared = { run, source: `Validation: ${validation_set}`, validation: true, brief: true, thumbnails: [], clips: [] };
  return steps.flatMap(([step, outcomes]) =>
    asked.map(([origin, question, gold], row) => {
      const [right, text] = outcomes[row] ?? [null, ""];
      return { ...shared, step, origin, question, gold, completions: [{ right, text, turns: [] }] };
    }),
  );
}

function offer(select, values, wanted) {
  select.replaceChildren(new Option("All", ""), ...values.map((value) => new Option(value, value)));
  select.value = values.includes(wanted) ? wanted : "";
}

function matching(group, verdict, search) {
  const found = (text) => !search || search.test(text);
  const inPrompt = found(group.question) || found(group.gold ?? "");
  return group.completions.filter((each) => ["", verdictOf(each)].includes(verdict) && (inPrompt || textsOf(each).some(found)));
}

// Without the origin's folders, which another run, or a resume, may have spelt differently.
function questionKey({ source, origin, question, gold }) {
  return JSON.stringify([source, origin.replace(/\S*\//g, ""), question.slice(0, 100), gold?.slice(0, 100)]);
}

function describeSample(groups) {
  const shares = new Set(
    groups.map(({ source, validation, snapshot: { groups: kept, rows } }) => {
      const share = rows ? `${kept.length} of ${counted(rows, "row")}` : counted(kept.length, "row");
      return validation ? `${share} of the validation set “${source.replace("Validation: ", "")}”` : `${share} per training rollout`;
    }),
  );
  return shares.size ? `The run log keeps only a sample: ${[...shares].join("; ")}.` : "";
}
