// Draws a request's time: as a row of the list, and layer by layer.

const STAGES = ["queue", "prefill", "transfer", "first_step", "decode"];
const MARKS = { push: "layers pushed to the store", pull: "layers pulled from it" };
const CUT = "»";

const stageName = (stage) => stage.replace("_", " ");

function stagesOf(request) {
  let end = 0;
  return STAGES.map((name) => {
    const [start, ms] = [end, request[`${name}_ms`]];
    end += ms;
    return { name, start, ms };
  }).filter((stage) => stage.ms > 0);
}

// Consecutive layers, as [first, count].
function runsOf(layers) {
  const runs = [];
  for (const layer of layers) {
    const last = runs.at(-1);
    if (last && last[0] + last[1] === layer) last[1] += 1;
    else runs.push([layer, 1]);
  }
  return runs;
}

function tickStep(span, width) {
  const least = span / Math.max(2, Math.min(8, width / 70)); // so that labels do not touch
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((n) => n * power).find((step) => step >= least);
}

// The layers move before the first token, so the chart ends just after it.
const chartSpan = (request) => Math.max(request.first_token_ms, 1) * 1.04;
const runsPast = (request, span) => sum(stagesOf(request), (stage) => stage.ms) > span + 1;

function layerChart(request, width) {
  const [left, top, bottom, span] = [52, 16, 166, chartSpan(request)];
  const x = (ms) => left + (Math.min(ms, span) / span) * (width - left - 14);
  const layers = 1 + Math.max(0, ...request.transfers.flatMap((transfer) => transfer.layers.slice(-1)));
  const y = (layer) => bottom - (layer / layers) * (bottom - top);
  const chart = svg("svg", { height: bottom + 18, role: "img", "aria-label": "Layers by time" });
  for (let ms = 0; ms < span; ms += tickStep(span, width - left)) {
    chart.append(svg("line", { x1: x(ms), x2: x(ms), y1: top, y2: bottom + 4 }));
    if (x(ms) > width - 24) continue;
    chart.append(svg("text", { x: x(ms), y: bottom + 15, "text-anchor": "middle" }, duration(ms)));
  }
  for (const { name, start, ms } of stagesOf(request)) {
    const box = { x: x(start), width: x(start + ms) - x(start) };
    chart.append(svg("rect", { ...box, class: `band ${name}`, y: top, height: bottom - top }));
    chart.append(svg("rect", { ...box, class: name, y: top - 10, height: 8 }));
  }
  for (const { direction, ms, bytes, layers: moved } of request.transfers) {
    const title = `${direction} of ${size(bytes)} at ${duration(ms)}`;
    // A push and its pull are drawn side by side, since they are less than a pixel apart.
    const beside = { x: x(ms) - (direction === "push" ? 3 : 0), width: 3, class: direction };
    for (const [first, many] of runsOf(moved)) {
      const box = { ...beside, y: y(first + many), height: y(first) - y(first + many) };
      chart.append(svg("rect", box, svg("title", {}, title)));
    }
  }
  const cut = svg("text", { class: "cut", x: width - 11, y: top - 2 }, CUT);
  if (runsPast(request, span)) chart.append(cut);
  const axis = (text, at) => svg("text", { x: left - 6, y: at, "text-anchor": "end" }, text);
  if (request.transfers.length) chart.append(axis(`layer ${layers - 1}`, top + 9), axis("0", bottom));
  return chart;
}

function overlapOf(request) {
  const pulls = request.transfers.filter((transfer) => transfer.direction === "pull");
  const total = sum(pulls, (pull) => pull.bytes);
  if (!total) return "";
  const filled = request.queue_ms + request.prefill_ms;
  const early = sum(pulls, (pull) => (pull.ms <= filled ? pull.bytes : 0));
  const during = request.prefill_worker ? `, ${percent(early, total)} of it during prefill` : "";
  return `${size(total)} of KV pulled${during}`;
}

function tokensOf({ prompt_tokens: prompt, cached_tokens: cached, completion_tokens: generated }) {
  return `${count(prompt)} prompt tokens (${count(cached)} cached), ${count(generated)} generated`;
}

function cutNote(request) {
  if (!runsPast(request, chartSpan(request))) return "";
  const lasted = ["running", "unknown"].includes(request.outcome) ? "has so far lasted" : "lasted";
  const whole = `the request ${lasted} ${duration(request.total_ms)}`;
  return `${CUT} The chart is cut just after the first token; ${whole}.`;
}

function drawDetail(request) {
  if (!request) return byId("detail").replaceChildren(html("p", "quiet", "No requests to show."));
  const times = stagesOf(request).map(({ name, ms }) => `${stageName(name)} ${duration(ms)}`);
  if (request.longest_gap_ms) times.push(`longest gap ${duration(request.longest_gap_ms)}`);
  const way = ["prefill", "store", "decode"].map((role) => request[`${role}_worker`]);
  const facts = [
    request.model && `model ${request.model}`,
    way.filter(Boolean).join(" → "),
    overlapOf(request),
    request.tenant && `tenant ${request.tenant}`,
    request.trace_id && `trace ${request.trace_id}`,
  ];
  const troubles = ["fallbacks", "resumes"].filter((name) => request[name]);
  byId("detail").replaceChildren(
    html("p", "", html("b", "", request.request_id), ` · ${request.outcome} · ${tokensOf(request)}`),
    html("p", "", times.join(" · ")),
    html("p", "quiet", facts.filter(Boolean).join(" · ")),
    html("p", "bad", troubles.map((name) => `${name}: ${request[name]}`).join(" · ")),
    layerChart(request, byId("detail").clientWidth),
    html("p", "quiet", cutNote(request)),
  );
}

function bar(request, span) {
  const share = (ms) => `${(100 * ms) / span}%`;
  const stages = stagesOf(request).map(({ name, start, ms }) =>
    svg("rect", { class: name, x: share(start), width: share(ms), y: 1, height: 9 }),
  );
  const pulls = request.transfers
    .filter((transfer) => transfer.direction === "pull")
    .map(({ ms }) => svg("rect", { class: "pull", x: share(ms), width: 1.5, y: 11, height: 5 }));
  const cut = html("span", "cut", runsPast(request, span) && CUT);
  return html("div", "bar", svg("svg", { height: 16 }, stages, pulls), cut);
}

function row(request, span, isChosen) {
  const { outcome, prompt_tokens: prompt, cached_tokens: cached } = request;
  const tokens = `${count(prompt)} → ${count(request.completion_tokens)}`;
  const ending = outcome === "ok" ? duration(request.first_token_ms) : outcome;
  const element = html(
    "button",
    "row",
    html("span", "", request.request_id),
    html("span", "model quiet", request.model.split("/").at(-1)),
    html("span", "quiet", tokens, cached > 0 && `, ${percent(cached, prompt)} cached`),
    bar(request, span),
    html("span", ["ok", "running", "cancelled", "unknown"].includes(outcome) ? "" : "bad", ending),
  );
  element.dataset.key = request.record_id;
  const started = new Date(request.started * 1000).toLocaleString();
  element.title = `${request.request_id}, from ${started}, for ${duration(request.total_ms)}`;
  element.setAttribute("aria-pressed", isChosen);
  return element;
}

byId("legend").append(
  ...STAGES.map((stage) => html("span", stage, stageName(stage))),
  ...Object.entries(MARKS).map(([name, meaning]) => html("span", name, meaning)),
  html("i", "", `${CUT} cut off`),
);
