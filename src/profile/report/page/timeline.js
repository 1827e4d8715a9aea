// A bar for each run, and the chosen run's wall clock with a lane for each costly operator.

// Returns a canvas that calls paint(context, width, colour) whenever its size changes or its redraw() is called.
function drawing(spec, height, paint) {
  const canvas = make(spec);
  canvas.style.height = `${height}px`;
  canvas.redraw = () => {
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "12px system-ui, sans-serif";
    context.textBaseline = "middle";
    const style = getComputedStyle(canvas);
    paint(context, canvas.clientWidth, (name) => style.getPropertyValue(`--${name}`));
  };
  new ResizeObserver(canvas.redraw).observe(canvas);
  return canvas;
}

function readSpan(data, [kind, kernel, label, start, end]) {
  const [name, operator, waits] = data.kernels[kernel] ?? [];
  const isKernel = kind === "kernel" && !waits;
  const shownKind = waits ? "wait" : kind;
  const lane = isKernel ? operator : { copy: "copies", wait: "waits", host: "host" }[shownKind];
  const text = [label, name !== undefined && `${operator} ${name}`].filter(Boolean).join(": ") || kind;
  return { kind: shownKind, lane, text, start, end };
}

function chooseLanes(runs) {
  const totals = new Map();
  const others = new Set();
  for (const run of runs) {
    for (const span of run.spans ?? []) {
      const weight = run.role === "warm-up" ? 1e-6 : 1;
      if (span.kind !== "kernel") others.add(span.lane);
      else totals.set(span.lane, (totals.get(span.lane) ?? 0) + weight * (span.end - span.start));
    }
  }
  const operators = [...totals.keys()].sort((a, b) => totals.get(b) - totals.get(a));
  return [...(operators.length > 6 ? [...operators.slice(0, 5), "other operators"] : operators), ...[...others].sort()];
}

function timeline(title, data) {
  const gutter = 130, laneHeight = 22, axisHeight = 22, runsHeight = 40;
  const runs = data.runs.map((run) => ({ ...run, spans: run.spans?.map((span) => readSpan(data, span)) }));
  const lanes = chooseLanes(runs);
  const laneOf = (span) => lanes.indexOf(lanes.includes(span.lane) ? span.lane : "other operators");
  let chosen, from, to, dragged;

  const runStep = () => Math.min(28, (strip.clientWidth - gutter) / runs.length);
  const strip = drawing("canvas", runsHeight + 8, (context, width, colour) => {
    // A slow warm-up would flatten every other bar.
    const tallest = 1.15 * largest(runs.filter((run) => run.role !== "warm-up").map((run) => run.wall_us));
    context.fillStyle = colour("faint");
    context.fillText("time of each run", 0, runsHeight / 2);
    runs.forEach((run, i) => {
      const height = Math.max(1, runsHeight * Math.min(1, run.wall_us / tallest));
      context.fillStyle = colour(i === chosen ? "ink" : { counted: "kernel", stall: "slower" }[run.role] ?? "other");
      context.fillRect(gutter + i * runStep(), runsHeight - height, Math.max(1, runStep() * 0.8), height);
    });
  });

  const timeAt = (x) => from + ((x - gutter) / (chart.clientWidth - gutter)) * (to - from);
  const chart = drawing("canvas.spans", lanes.length * laneHeight + axisHeight, (context, width, colour) => {
    const place = (us) => gutter + Math.min(1, Math.max(0, (us - from) / (to - from))) * (width - gutter);
    const bottom = lanes.length * laneHeight;
    lanes.forEach((lane, i) => {
      context.fillStyle = colour("panel");
      context.fillRect(gutter, i * laneHeight, width - gutter, laneHeight - 2);
      context.fillStyle = colour("ink");
      context.fillText(visible(lane), 0, (i + 0.5) * laneHeight, gutter - 8);
    });
    const rough = ((to - from) * 110) / Math.max(110, width - gutter);
    const step = [1, 2, 5, 10].map((m) => m * 10 ** Math.floor(Math.log10(rough))).find((size) => size >= rough);
    for (let tick = Math.ceil(from / step); tick * step < to; tick++) {
      context.fillStyle = colour("line");
      context.fillRect(place(tick * step), 0, 1, bottom + 16);
      context.fillStyle = colour("faint");
      const label = `${+((tick * step) / 1000).toFixed(6)} ms`;
      if (place(tick * step) + context.measureText(label).width + 4 < width) context.fillText(label, place(tick * step) + 4, bottom + 11);
    }
    const colours = Object.fromEntries(["kernel", "copy", "wait", "host"].map((kind) => [kind, colour(kind)]));
    for (const span of runs[chosen].spans) {
      if (span.end < from || span.start > to) continue;
      const x = place(span.start), size = place(span.end) - x, y = laneOf(span) * laneHeight;
      context.fillStyle = colours[span.kind];
      context.fillRect(x, y, size > 4 ? size - 1 : Math.max(size, 0.3), laneHeight - 2);
      if (size < 45) continue;
      let text = visible(span.text).slice(0, 200);
      if (context.measureText(text).width > size - 8) text = text.slice(0, Math.floor((size - 8) / 7.5)) + "…";
      context.fillStyle = "#fff";
      context.fillText(text, x + 4, y + laneHeight / 2 - 1, size - 8);
    }
    if (!dragged) return;
    context.fillStyle = "#8885";
    context.fillRect(place(dragged[0]), 0, place(dragged[1]) - place(dragged[0]), bottom);
  });

  const hint = "Point at a span for its name. Drag across the chart to zoom in.";
  const readout = make("p.readout.faint", hint);
  const menu = make("select", runs.map((run, i) => {
    const role = i === data.typical ? "typical" : run.role === "counted" ? "" : run.role;
    const label = [`Run ${i + 1}`, time(run.wall_us / 1000), run.shapes, role].filter(Boolean).join(" · ");
    return run.spans && Object.assign(make("option", label), { value: i });
  }));

  function choose(run) {
    if (!runs[run]?.spans) return;
    [chosen, from, to] = [run, 0, Math.max(runs[run].wall_us, 0.01)];
    menu.value = run;
    strip.redraw();
    chart.redraw();
  }

  menu.onchange = () => choose(Number(menu.value));
  strip.onclick = (event) => choose(Math.floor((event.offsetX - gutter) / runStep()));
  chart.onpointerdown = (event) => (dragged = [timeAt(event.offsetX), timeAt(event.offsetX)]);
  chart.onpointermove = (event) => {
    const at = timeAt(event.offsetX), slack = timeAt(event.offsetX + 2) - at;
    const inLane = runs[chosen].spans.filter((span) => laneOf(span) === Math.floor(event.offsetY / laneHeight));
    const near = (margin) => inLane.find((span) => span.start - margin <= at && at <= span.end + margin);
    const span = near(0) ?? near(slack);
    readout.textContent = span ? visible(`${time((span.end - span.start) / 1000)} · ${span.text}`) : hint;
    if (!dragged) return;
    dragged[1] = at;
    chart.redraw();
  };
  chart.onpointerup = chart.onpointerleave = () => {
    if (!dragged) return;
    const [start, end] = [Math.max(from, Math.min(...dragged)), Math.min(to, Math.max(...dragged))];
    if (end - start > Math.max(0.01, (to - from) / 200)) [from, to] = [start, end];
    dragged = undefined;
    chart.redraw();
  };
  choose(data.typical);
  const controls = make("div.controls", menu, button("Whole run", () => choose(chosen)));
  return make("section", make("h2", title), controls, runs.length > 1 && strip, chart, readout);
}
