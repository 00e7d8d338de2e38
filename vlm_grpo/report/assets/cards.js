// A card shows a prompt beside its completions: those of one step, or of every step for a question that is followed.

const SHOWN_AT_EACH_END = 400; // characters of a long completion
const LIMITS = { length: "cut off", turns: "turn limit", images: "image limit" }; // by an episode's ending

function groupCard(group, completions, { nameRun, search, follow }) {
  const title = [nameRun && group.run, `Step ${group.step}`, group.source];
  const prompt = promptColumn(group, title, search, `${tally(group)} · ${group.origin}`);
  if (group.validation) prompt.append(button("follow", (event) => follow(group, event.target), "Follow this question"));
  const rows = completions.map((completion) => completionRow(completion, group, search));
  return element("article", "card group", prompt, element("div", "completions", ...rows));
}

// `history` holds one run's groups for one question, oldest first.
function historyCard(history, { nameRun }) {
  const first = history.find((group) => !group.brief) ?? history[0];
  const moments = history.map((group) =>
    element("div", "moment",
      element("h4", "", `Step ${group.step}: ${tally(group)}`),
      ...group.completions.map((completion) => completionRow(completion, group, null)),
    ),
  );
  const timeline = history.map((group, index) => {
    const verdicts = new Set(group.completions.map(verdictOf));
    const colour = verdicts.size === 1 ? [...verdicts][0] : "cut-off";
    return button(`badge ${colour}`, () => moments[index].scrollIntoView(), `Step ${group.step}: ${tally(group)}`);
  });
  const prompt = promptColumn(first, [nameRun && first.run, first.source], null, first.origin);
  return element("article", "card group", prompt, element("div", "completions", element("div", "timeline", ...timeline), ...moments));
}

function tally({ completions, brief }) {
  if (brief) return `${verdictOf(completions[0])} (only its answer was kept)`;
  const graded = completions.filter((each) => each.right !== null);
  const ungraded = completions.length - graded.length;
  const parts = [graded.length && `${graded.filter((each) => each.right).length} of ${graded.length} right`, ungraded && `${ungraded} ungraded`];
  return parts.filter(Boolean).join(", ");
}

function verdictOf({ right }) {
  return right === null ? "ungraded" : right ? "right" : "wrong";
}

function promptColumn(group, title, search, note) {
  const unseen = group.image_count - group.thumbnails.length;
  const unseenClips = group.clip_count - group.clips.length;
  const images = group.thumbnails.map((jpeg, index) => picture(jpeg, `Image ${index + 1} of ${group.image_count}`));
  return element("div", "prompt",
    element("h3", "", title.filter(Boolean).join(" · ")),
    element("div", "images", ...images),
    unseen > 0 && element("p", "muted", `and ${counted(unseen, "more image")}`),
    ...group.clips.map(strip),
    unseenClips > 0 && element("p", "muted", `and ${counted(unseenClips, "more video")}`),
    element("p", "question", ...highlighted(group.question, search)),
    group.gold !== null && labelled("gold", "Reference answer", highlighted(group.gold, search)),
    element("p", "muted origin", note),
  );
}

function completionRow(completion, group, search) {
  const { answer, total, advantage, rewards, tokens, truncated, text, turns, ending, tool_tokens, disputed } = completion;
  const limit = LIMITS[ending] ?? (truncated && "cut off");
  const verdict = verdictOf(completion);
  const badge = element("span", `badge ${verdict}`, verdict);
  if (group.brief) {
    return element("div", `completion ${verdict}`, element("div", "facts", badge, labelled("answer", "Answer", highlighted(text, search))));
  }
  const parts = Object.entries(rewards).map(([name, value]) => `${name} ${score(value)}`);
  const facts = element("div", "facts",
    badge,
    answer === null ? element("span", "muted answer", "No answer found") : labelled("answer", "Answer", [answer]),
    labelled("reward", "Reward", [score(total)], element("span", "muted", ` (${parts.join(", ")})`)),
    advantage !== null && labelled("advantage", "Advantage", [(advantage > 0 ? "+" : "") + score(advantage)]),
    element("span", "muted", counted(tokens - tool_tokens, "token"), tool_tokens > 0 && ` + ${tool_tokens.toLocaleString("en")} from tools`),
    turns.length > 0 && element("span", "muted", counted(toolCalls(turns), "tool call")),
    limit && element("span", "badge cut-off", limit),
  );
  const body = turns.length ? episode(turns, group, search) : [textBlock(text, search)];
  return element("div", `completion ${verdict}`, facts, ...body, disputed.length > 0 && disagreement(disputed));
}

function disagreement(tokens) {
  const shown = tokens.map(([before, token, gap]) =>
    element("span", "", element("span", "muted", before.replace(/\s/g, " ")), element("mark", "", token.replaceAll("\n", "↵")), ` ${gap}`),
  );
  return element("p", "disputed", element("b", "", "The teacher disagrees most at (its log-prob minus the student's):"), ...shown);
}

function textBlock(text, search) {
  return element("pre", "", ...(search ? highlighted(text, search) : folded(text))); // a fold could hide a match
}

function folded(text) {
  const characters = [...text];
  if (characters.length < 3 * SHOWN_AT_EACH_END) return [text];
  const middle = characters.slice(SHOWN_AT_EACH_END, -SHOWN_AT_EACH_END);
  const fold = button("", () => fold.replaceWith(middle.join("")), `… ${counted(middle.length, "more character")} …`);
  return [characters.slice(0, SHOWN_AT_EACH_END).join(""), fold, characters.slice(-SHOWN_AT_EACH_END).join("")];
}

function labelled(className, label, value, ...rest) {
  return element("span", className, element("span", "muted", `${label} `), element("b", "", ...value), ...rest);
}

// Three digits, or as many more as keep a near miss from showing as a round number: 0.9996 is not 1.
function score(value) {
  if (value === null) return "n/a";
  const rounded = (digits) => Number(value.toPrecision(digits));
  let digits = 3;
  while (digits < 17 && rounded(digits) === rounded(2) && rounded(digits) !== rounded(Number.isInteger(rounded(2)) ? 17 : 7)) digits++;
  return String(Math.abs(value) >= 1000 ? Math.round(value) : rounded(digits));
}
