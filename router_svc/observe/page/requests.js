// The list of recent requests, its search, and the one that is chosen.

let listed = [];
let chosen = null; // as it was last seen; null follows the newest request that had a prefill
let drawn = []; // the rows on screen, which lag behind `listed` while one is pressed
let isPressed = false;

const searched = () => byId("find").value.trim();

// The chosen request is asked for by itself, since newer ones push it off the list.
async function findRequests() {
  const key = chosen?.record_id;
  const query = { order: byId("order").value, prefix: searched() };
  const alone = key ? getRequests({ record_id: key }) : [];
  const [requests, own] = await Promise.all([getRequests(query), alone]);
  return { requests, key, own: own[0] };
}

// A request that was last seen running must not look as if it still were.
const asUnknown = (request) =>
  request?.outcome === "running" ? { ...request, outcome: "unknown" } : request;

function showRequests({ requests, key, own }) {
  listed = requests;
  if (key && chosen?.record_id === key) chosen = own ?? asUnknown(chosen);
  drawRequests();
}

function drawRequestsAsUnknown() {
  [listed, chosen] = [listed.map(asUnknown), asUnknown(chosen)];
  drawRequests();
}

function drawRequests() {
  if (isPressed) return; // a redraw could put another row under the pointer before its release
  drawn = listed;
  const followed = listed.find((request) => request.prefill_worker) ?? listed[0];
  const shown = chosen?.request_id.startsWith(searched()) ? chosen : followed;
  drawDetail(shown);
  byId("follow").hidden = !chosen;
  // A long reply's bar runs off the edge. Scaled to fit, it would make every wait too small to see.
  const longest = (name) => Math.max(1, ...listed.map((request) => request[name]));
  const span = Math.min(longest("total_ms"), 2 * longest("first_token_ms"));
  const focused = document.activeElement.dataset.key;
  const rows = listed.map((request) => row(request, span, request.record_id === shown.record_id));
  byId("rows").replaceChildren(...rows);
  rows.find((each) => each.dataset.key === focused)?.focus({ preventScroll: true });
}

function choose(request) {
  chosen = request;
  drawRequests();
}

byId("rows").addEventListener("click", (event) => {
  const key = event.target.closest(".row")?.dataset.key;
  // The first click of two may have moved the rows.
  if (key && event.detail < 2) choose(drawn.find((request) => request.record_id === key));
});
byId("follow").addEventListener("click", () => choose(null));
byId("rows").addEventListener("pointerdown", (event) => (isPressed = event.button === 0));
for (const ending of ["pointerup", "pointercancel", "blur"]) {
  window.addEventListener(ending, () => (isPressed = false));
}
