// The box that tries a prompt.

let asking = null; // stops the reply that is under way

function promptRequest() {
  const text = byId("prompt").value;
  const shared = {
    model: byId("ask-model").value || undefined,
    max_tokens: byId("max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  };
  return byId("as-chat").checked
    ? ["v1/chat/completions", { ...shared, messages: [{ role: "user", content: text }] }]
    : ["v1/completions", { ...shared, prompt: text }];
}

function describeReply(id, { usage, kvrelay }) {
  const wait = sum(STAGES.slice(0, -1), (stage) => kvrelay[`${stage}_ms`]);
  const cached = usage.prompt_tokens_details.cached_tokens;
  return (
    `Request ${id}: ${count(usage.prompt_tokens)} prompt tokens (${count(cached)} cached), ` +
    `${count(usage.completion_tokens)} generated; first token in ${duration(wait)}.`
  );
}

async function streamReply(signal) {
  const [path, body] = promptRequest();
  const headers = { "Content-Type": "application/json" };
  const response = await call(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  let note = "";
  for await (const event of serverEvents(response)) {
    if (event.error) throw new Problem(sentence(`The reply broke off: ${event.error.message}`));
    const { text, delta } = event.choices[0] ?? {};
    if (delta?.reasoning) byId("reply").append(html("span", "quiet", delta.reasoning));
    byId("reply").append(text ?? delta?.content ?? "");
    if (event.usage) note = describeReply(response.headers.get("x-request-id"), event);
  }
  return note;
}

function showNote(text, classes) {
  Object.assign(byId("reply-note"), { textContent: text, className: classes });
}

// A click comes before the form is checked, so Stop works whatever is in the form.
byId("send").addEventListener("click", (event) => {
  const isDoubleClick = event.detail > 1;
  if (asking || isDoubleClick) event.preventDefault();
  if (!isDoubleClick) asking?.abort();
});

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (asking) return;
  asking = new AbortController();
  // As a submit button, it would also be clicked by Enter in a field.
  Object.assign(byId("send"), { textContent: "Stop", type: "button" });
  byId("reply").replaceChildren();
  showNote("", "quiet");
  try {
    showNote(await streamReply(asking.signal), "quiet");
  } catch (error) {
    if (asking.signal.aborted) showNote("Stopped.", "quiet");
    else showNote(explain(error), "bad");
  }
  asking = null;
  Object.assign(byId("send"), { textContent: "Send", type: "submit" });
});
