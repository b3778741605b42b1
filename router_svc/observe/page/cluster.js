// Draws the processes, and what flows between them.

const ROLES = ["router", "prefill", "store", "decode"];
const ABSENT = { prefill: "none: decode computes prompts", store: "none", decode: "none" };
// Other routers' counters arrive every two seconds, so rates are taken over several looks.
const LOOKS_PER_RATE = 4;

const looks = [];
let lastCluster = null;

const counted = (worker, name) =>
  sum(Object.entries(worker.counters), ([key, n]) => (key.split(".")[0] === name ? n : 0));

function rate(worker, name) {
  const oldest = looks.find((look) => look.workers.has(worker.id));
  const seconds = (looks.at(-1).moment - oldest.moment) / 1000;
  const gained = counted(worker, name) - counted(oldest.workers.get(worker.id), name);
  return seconds ? Math.max(0, gained) / seconds : 0;
}

const pair = (left, right) =>
  html("div", "pair", html("span", "quiet", left), html("span", "", right));

function meter(parts, whole) {
  const spans = Object.entries(parts).map(([name, part]) => {
    const span = html("span", name);
    span.style.width = `${(100 * part) / whole}%`;
    return span;
  });
  return html("div", "meter", spans);
}

const hitRate = (worker) =>
  pair("cache hits", percent(counted(worker, "hit_blocks"), counted(worker, "queried_blocks")));

function routerFacts(worker) {
  return [
    pair("generating", `${count(rate(worker, "generated_tokens"))} tokens/s`),
    pair("finished", count(counted(worker, "replies") + counted(worker, "scores"))),
    pair("refused", count(counted(worker, "refusals"))),
  ];
}

function storeFacts(worker) {
  const { kv_bytes_used: used, kv_bytes_total: total, counters } = worker;
  const disk = `${size(counters.disk_bytes_used)} of ${size(counters.disk_bytes_total)}`;
  return [
    hitRate(worker),
    counters.disk_bytes_total > 0 && pair("disk", disk),
    total > 0 && [meter({ used }, total), pair("memory", `${size(used)} of ${size(total)}`)],
  ];
}

function weightsFacts({ model, weights, weights_state: state }) {
  const others = (state?.versions ?? []).filter(({ source }) => source.weights !== weights);
  const failures = Object.entries(state?.failures ?? {});
  return [
    pair("model", model),
    pair("weights", shortDigest(weights)),
    ...others.map((own) =>
      pair("also has", `${shortDigest(own.source.weights)} (${count(own.active_requests)})`),
    ),
    ...failures.map(([digest, why]) => html("p", "bad", `cannot load ${shortDigest(digest)}: ${why}`)),
  ];
}

function workerFacts(worker) {
  if (!worker.pages) return [];
  const { in_use, reserved, cached, total } = worker.pages;
  const adapters = worker.adapter_cache?.digests.length;
  return [
    ...weightsFacts(worker),
    adapters > 0 && pair("adapters", `${count(adapters)}, ${size(worker.adapter_cache.bytes_used)}`),
    pair("computing", `${count(rate(worker, "computed_tokens"))} tokens/s`),
    hitRate(worker),
    meter({ in_use, reserved, cached }, total),
    pair("KV held", `${percent(in_use + reserved, total)} of ${size(worker.kv_bytes_total)}`),
  ];
}

function card(worker) {
  const facts = { router: routerFacts, store: storeFacts }[worker.role] ?? workerFacts;
  const queued = worker.role !== "store" && pair("queued", `${count(worker.queued_tokens)} tokens`);
  const isDown = ["lost", "unknown"].includes(worker.state);
  const state = html("span", isDown || worker.state === "waiting" ? "bad" : "quiet", worker.state);
  const isUp = worker.id && !isDown;
  const element = html(
    "div",
    `card ${worker.state === "unknown" ? "lost" : worker.state}`,
    html("div", "pair", html("b", "", worker.id || worker.address), state),
    isUp && [pair("requests", count(worker.active_requests)), queued, ...facts(worker)].flat(),
    worker.problem && html("p", "bad", worker.problem),
  );
  const { address, version, backend, isa, quantization, revision } = worker;
  const details = [address, version, backend, isa, quantization, revision];
  element.title = details.filter(Boolean).join(" · ");
  return element;
}

function column(role, workers) {
  const cards = workers.length ? workers.map(card) : html("div", "card absent quiet", ABSENT[role]);
  return html("div", `column ${role}`, html("h3", "", role), cards);
}

// Arrows stay in the document between looks, or their dashes would jump.
function arrow(name, role, path, [x, y], lines, isBusy) {
  const id = `flow-${name}`;
  const parts = [svg("path", { class: "wire" }), svg("path", {}), svg("g", {})];
  const group = byId(id) ?? byId("flows").appendChild(svg("g", { id }, parts));
  const [wire, head, labels] = group.children;
  group.setAttribute("class", `${role} ${isBusy ? "busy" : ""}`);
  wire.setAttribute("d", path.wire);
  head.setAttribute("d", path.head);
  const label = (line, n) => svg("text", { x, y: y + 26 * n, "text-anchor": "middle" }, line);
  labels.replaceChildren(...lines.map(label));
}

function drawFlows(ofRole) {
  const frame = byId("flows").getBoundingClientRect();
  if (!frame.width) return;
  const boxes = ROLES.map((role) => {
    const cards = byId("roles").querySelectorAll(`.${role} .card`);
    const [first, last] = [cards[0], cards[cards.length - 1]].map((c) => c.getBoundingClientRect());
    const [left, right] = [first.left - frame.left, first.right - frame.left];
    return { left, right, top: first.top - frame.top, bottom: last.bottom - frame.top };
  });
  const total = (role, name) => sum(ofRole(role), (worker) => rate(worker, name));
  const bytes = (name) => total("store", name);
  const [published, reused] = [bytes("published_bytes"), bytes("prefill_pulled_bytes")];
  const words = (name, amount) => (name === "prompts" ? `${count(amount)} tokens` : size(amount));
  const between = [
    // For each arrow: its name, its colour, the columns that it goes from and to, and its rate.
    ["prompts", "prefill", 0, 1, total("prefill", "computed_tokens")],
    ["pushed", "store", 1, 2, bytes("pushed_bytes") - published],
    ["reused", "store", 2, 1, reused],
    ["pulled", "store", 2, 3, bytes("pulled_bytes") - reused],
    ["published", "decode", 3, 2, published],
  ];
  for (const [name, role, source, target, amount] of between) {
    const way = target - source; // 1 to the right, on the upper line; -1 to the left, below it
    const [near, far] = way > 0 ? ["right", "left"] : ["left", "right"];
    const [from, to] = [boxes[source][near] + 6 * way, boxes[target][far] - 6 * way];
    const y = boxes[0].top + (way > 0 ? 26 : 80);
    const head = `M${to - 6 * way} ${y - 5}l${6 * way} 5l${-6 * way} 5`;
    // A difference of two rates is not exactly 0 when they are equal.
    const shown = amount < 0.001 ? 0 : amount;
    const lines = [name, `${words(name, shown)}/s`];
    const path = { wire: `M${from} ${y}H${to}`, head };
    arrow(name, role, path, [(from + to) / 2, y - 9], lines, shown > 0);
  }
  const [router, decode] = [boxes[0], boxes[3]];
  const [from, to] = [decode, router].map((box) => (box.left + box.right) / 2);
  const [y, tip] = [frame.height - 14, router.bottom + 6];
  const tokens = total("router", "generated_tokens");
  const back = {
    wire: `M${from} ${decode.bottom + 6}V${y}H${to}V${tip}`,
    head: `M${to - 5} ${tip + 6}l5 -6l5 6`,
  };
  const label = [`replies, ${count(tokens)} tokens/s`];
  arrow("replies", "decode", back, [(from + to) / 2, y - 7], label, tokens > 0);
}

function drawTotals(index, routers) {
  const total = (name) => sum(routers, (router) => counted(router, name));
  const totals = {
    "tokens/s": count(sum(routers, (router) => rate(router, "generated_tokens"))),
    running: count(sum(routers, (router) => router.active_requests - router.queued_requests)),
    queued: count(sum(routers, (router) => router.queued_requests)),
    "prompts cached": percent(total("cached_tokens"), total("prompt_tokens")),
    fallbacks: count(total("fallbacks")),
    resumes: count(total("resumes")),
    index,
  };
  const entry = ([name, value]) =>
    html("div", "", html("dt", "", name), html("dd", value === "degraded" ? "bad" : "", value));
  byId("totals").replaceChildren(...Object.entries(totals).map(entry));
}

const canServe = (workers) =>
  workers.some(({ role, state }) => role === "decode" && state === "ready");

// A router's own state says "ready" even while it has no worker to serve with.
function drawCluster({ index, workers }) {
  const isStuck = ({ role, state }) => role === "router" && state === "ready" && !canServe(workers);
  lastCluster = { index, workers };
  drawProcesses(index, workers.map((w) => (isStuck(w) ? { ...w, state: "waiting" } : w)));
}

// Only the router knows of the others, so without it nothing is known of any process.
function drawClusterAsUnknown() {
  if (!lastCluster) return;
  looks.length = 0;
  drawProcesses("", lastCluster.workers.map((w) => ({ ...w, state: "unknown", problem: "" })));
  for (const value of byId("totals").querySelectorAll("dd")) value.textContent = "–";
}

function drawProcesses(index, workers) {
  looks.push({ moment: performance.now(), workers: new Map(workers.map((w) => [w.id, w])) });
  looks.splice(0, looks.length - LOOKS_PER_RATE);
  const byModel = [...workers].sort((a, b) => a.model.localeCompare(b.model));
  const ofRole = (role) => byModel.filter((worker) => worker.role === role);
  const columns = ROLES.map((role) => column(role, ofRole(role)));
  const unknown = workers.filter((worker) => !ROLES.includes(worker.role));
  if (unknown.length) columns.push(column("unknown", unknown));
  byId("roles").replaceChildren(...columns);
  drawTotals(index, ofRole("router"));
  drawFlows(ofRole);
}
