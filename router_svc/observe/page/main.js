// Looks at the cluster once a second, while the page is in view.

const LOOK_MS = 1000;

function showPanels(areShown) {
  for (const id of ["models", "cluster", "requests", "totals"]) byId(id).hidden = !areShown;
  byId("access").hidden = areShown;
}

// A screen reader says an alert again whenever its text is set.
function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

// Returns what the key may see, which without an admin key is only whether the router is ready.
async function ask() {
  const ready = await isReady();
  try {
    const [cluster, found] = await Promise.all([getJson("kvrelay/v1/cluster"), findRequests()]);
    return { ready, cluster, found };
  } catch (error) {
    if (![401, 403].includes(error.status)) throw error;
    if (error.status === 403) await offerListedModels();
    return { ready, needs: error.message };
  }
}

function whyNotReady(cluster) {
  if (cluster && !canServe(cluster.workers)) {
    return "Nothing can be served: no decode worker is ready.";
  }
  return "This router is not ready: it is starting or stopping, or has no decode worker to use.";
}

async function look() {
  const usedKey = apiKey;
  const { error, ready, needs, cluster, found } = await ask().catch((error) => ({ error }));
  if (usedKey !== apiKey) return;
  if (error) {
    say("trouble", `${explain(error)} Nothing can be served here, and what is shown is out of date.`);
    byId("models").classList.add("stale");
    drawClusterAsUnknown();
    drawRequestsAsUnknown();
    return;
  }
  say("trouble", ready ? "" : whyNotReady(cluster));
  showPanels(!needs);
  if (needs) return say("access-reason", needs);
  drawModels(cluster);
  drawCluster(cluster);
  showRequests(found);
}

// Polling goes on while the page asks for a key, since the router's keys may change.
async function keepLooking() {
  try {
    if (!document.hidden) await look();
  } finally {
    setTimeout(keepLooking, LOOK_MS);
  }
}

byId("access").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  const isKey = /^[!-~]+$/.test(key);
  if (isKey) [apiKey, byId("key").value] = [key, ""];
  say("key-problem", isKey ? "" : "A key is printable ASCII with no spaces.");
});

keepLooking();
