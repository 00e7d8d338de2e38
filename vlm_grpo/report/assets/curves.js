// Draws a uPlot chart in each figure, once it has a width: those that are folded away have none.

const CHART_HEIGHT = 150;
const SMOOTH_FROM = 30; // points; a sparser curve is drawn as it is

function showCurves({ runs, charts }) {
  const smooth = document.getElementById("smooth");
  const logScale = document.getElementById("log-scale");
  const shown = [...document.querySelectorAll(".shown-runs input")];
  const plots = new Map();
  const zooms = new Map(); // by box, while the charts are drawn anew

  function draw(box) {
    if (!box.clientWidth) return;
    if (plots.has(box)) return plots.get(box).setSize({ width: box.clientWidth, height: CHART_HEIGHT });
    const key = box.parentElement.dataset.key;
    const style = { smooth: smooth.checked && !key.startsWith("eval_"), log: logScale.checked };
    const lines = charts[key].filter((line) => shown[line.run].checked);
    box.replaceChildren();
    box.nextElementSibling.replaceChildren();
    if (!lines.length) return box.append(element("p", "muted empty", "Only hidden runs logged this."));
    plots.set(box, plot(box, lines, runs, style));
    if (zooms.get(box)) plots.get(box).setScale("x", zooms.get(box));
  }

  const boxes = document.querySelectorAll(".plot");
  // Drawing changes a box's height, which must not happen inside the observer's own callback.
  const observer = new ResizeObserver((entries) => requestAnimationFrame(() => entries.forEach((e) => draw(e.target))));
  boxes.forEach((box) => { draw(box); observer.observe(box); });
  document.getElementById("curves").onchange = () => {
    for (const [box, chart] of plots) {
      const [{ min, max }, steps] = [chart.scales.x, chart.data[0]];
      zooms.set(box, (min > steps[0] || max < steps.at(-1)) && { min, max });
      chart.destroy();
    }
    plots.clear();
    boxes.forEach(draw);
  };
}

function plot(box, lines, runs, style) {
  const log = style.log && lines.every((line) => line.values.every((v) => v >= 0) && line.values.some((v) => v > 0));
  const tables = [];
  const series = [{}];
  for (const line of lines) {
    const { colour } = runs[line.run];
    const values = log ? line.values.map((value) => value || null) : line.values;
    const smoothed = style.smooth && values.length >= SMOOTH_FROM;
    series.push({
      stroke: smoothed ? `${colour}30` : colour,
      width: smoothed ? 1 : 2,
      points: { show: values.length < SMOOTH_FROM, size: 5, fill: colour },
    });
    tables.push([line.steps, values]);
    if (smoothed) {
      series.push({ stroke: colour, width: 2, points: { show: false } });
      tables.push([line.steps, movingAverage(line.values).map((value) => (log ? value || null : value))]);
    }
  }
  const axis = { stroke: "#5b6472", font: "11px system-ui, sans-serif", grid: { stroke: "#eceef2", width: 1 }, ticks: { show: false } };
  const options = {
    width: box.clientWidth,
    height: CHART_HEIGHT,
    padding: [10, 16, 0, 0],
    series,
    scales: { x: { time: false, range: stepRange }, y: log ? { distr: 3 } : { range: valueRange } },
    axes: [
      { ...axis, size: 24, incrs: [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power)) },
      { ...axis, size: 52, space: 24, values: (_, ticks) => ticks.map((tick) => (tick == null ? "" : short(tick))) },
    ],
    legend: { show: false },
    // By default a run with no value at the cursor's step would be marked at its nearest one.
    cursor: { y: false, sync: { key: "step" }, dataIdx: (_, __, index) => index },
    hooks: { setCursor: [(chart) => showStep(chart.data[0][chart.cursor.idx])] },
  };
  const showStep = (step) => box.nextElementSibling.replaceChildren(...lines.map((line) => reading(line, runs, step)));
  showStep(undefined);
  return new uPlot(options, uPlot.join(tables), box);
}

// A run's value at the cursor's step or, with no cursor, at its own last step.
function reading(line, runs, step = line.steps.at(-1)) {
  const { name, colour } = runs[line.run];
  const value = line.values[line.steps.indexOf(step)];
  const swatch = element("span", "swatch");
  if (runs.length > 1) swatch.style.background = colour;
  const where = `${line.averaged > 1 ? `mean of ${line.averaged} up to` : "at"} step ${step.toLocaleString("en")}`;
  return element("div", "reading",
    swatch,
    Object.assign(element("span", "name", element("bdi", "", runs.length > 1 ? name : "")), { title: name }),
    element("b", "", value === undefined ? "no value" : short(value)),
    element("span", "muted", where),
  );
}

// uPlot would stretch a single point or a constant over 0 to 100.
function stepRange(_, min, max) {
  return min < max ? [min, max] : [Math.max(0, min - 1), max + 1];
}

function valueRange(_, min, max) {
  return min === 0 && max === 0 ? [0, 1] : uPlot.rangeNum(min, max, 0.1, true);
}

// Centred, so that the trend does not lag behind the curve.
function movingAverage(values) {
  const reach = Math.max(2, Math.round(values.length / 50));
  return values.map((_, index) => {
    const near = values.slice(Math.max(0, index - reach), index + reach + 1);
    return near.reduce((sum, value) => sum + value) / near.length;
  });
}

function short(value) {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(4));
  return size !== 0 && (size < 1e-3 || size >= 1e5) ? Number(value.toPrecision(3)).toExponential() : String(rounded);
}
