// The served models with their versions, queues and adapters, and the prompt box's choice of one.

const sourceOf = ({ path, revision }) => [path, shortDigest(revision)].filter(Boolean).join("@");

function adapterLine(adapter, workers) {
  const caches = workers.map((worker) => worker.adapter_cache).filter(Boolean);
  const holders = caches.filter((cache) => cache.digests.includes(adapter.digest)).length;
  const where = `in the memory of ${holders} of ${caches.length} workers`;
  const facts = [sourceOf(adapter), shortDigest(adapter.digest), where].join(" · ");
  return html("p", "adapter", "adapter ", html("b", "", adapter.name), html("span", "quiet", ` ${facts}`));
}

function modelCard(model, cluster) {
  const workers = cluster.workers.filter((w) => w.model === model.name && w.state === "ready");
  const adapters = cluster.adapters.filter((adapter) => adapter.model === model.name);
  const updated = model.updated_at > 0 && new Date(model.updated_at * 1000).toLocaleString();
  const source = sourceOf(model);
  return html(
    "div",
    "served",
    html("b", "", model.name),
    source !== model.name && pair("from", source),
    pair("weights", shortDigest(model.weights) || "–"),
    updated && pair("updated", updated),
    pair("fingerprint", model.system_fingerprints.join(", ") || "–"),
    model.former_fingerprints.length > 0 && pair("still loaded", model.former_fingerprints.join(", ")),
    pair("workers", `${model.prefill_workers} prefill, ${model.decode_workers} decode`),
    pair("requests here", `${count(model.active_requests)}, ${count(model.queued_requests)} queued`),
    adapters.map((adapter) => adapterLine(adapter, workers)),
    model.problem && html("p", "bad", model.problem),
  );
}

function drawModels(cluster) {
  const names = cluster.models.map((model) => model.name);
  byId("model").textContent = names.length > 1 ? `${names.length} models` : names[0];
  byId("models").classList.remove("stale");
  byId("models").replaceChildren(...cluster.models.map((model) => modelCard(model, cluster)));
  offerModels([...names, ...cluster.adapters.map((adapter) => adapter.name)]);
}

// The options are replaced only when they change, since that closes an open list.
function offerModels(names) {
  const picker = byId("ask-model");
  const chosen = picker.value;
  // A choice that is no longer served stays, or the prompt would quietly go to another model.
  const offered = chosen && !names.includes(chosen) ? [...names, chosen] : names;
  if (JSON.stringify(offered) === JSON.stringify([...picker.options].map((o) => o.value))) return;
  picker.replaceChildren(...offered.map((name) => new Option(name, name, false, name === chosen)));
  picker.hidden = offered.length < 2;
}

// For a key that may send prompts, but may not see the cluster.
async function offerListedModels() {
  const listed = await getJson("v1/models").catch(() => null);
  if (listed) offerModels(listed.data.map((model) => model.id));
}
