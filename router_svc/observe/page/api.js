// Calls the router. Paths are relative, so the page also works behind a proxy's prefix.

let apiKey = ""; // kept in memory only

// An error whose message is a sentence to show on the page.
class Problem extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

const sentence = (text) => `${text.replace(/\.$/, "")}.`;

function refusal(status, reason) {
  if (status === 401) return apiKey ? "That key is not valid." : "This server needs an API key.";
  if (status === 403) return "This key may send prompts. To see the cluster, give an admin key.";
  // A proxy in front of the router writes its errors in a form of its own.
  if (!reason) return `The router cannot be reached: something else answered, with status ${status}.`;
  return sentence(`The request ${status < 500 ? "was refused" : "failed"}: ${reason}`);
}

// The browser's own messages differ between browsers, and say nothing of the router.
function explain(error) {
  if (error instanceof Problem) return error.message;
  if (error instanceof SyntaxError) return "The router's answer cannot be read.";
  return "The router does not answer.";
}

async function call(path, options = {}) {
  const headers = { ...options.headers, ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Problem(refusal(response.status, body?.error?.message), response.status);
}

const promptly = () => ({ signal: AbortSignal.timeout(5000), cache: "no-store" });
const getJson = async (path) => (await call(path, promptly())).json();
const getRequests = async (query) =>
  (await getJson(`kvrelay/v1/requests?${new URLSearchParams(query)}`)).requests;

// /ready needs no key, and answers 503 when the router is not ready.
async function isReady() {
  const response = await fetch("ready", promptly());
  const body = await response.json().catch(() => null);
  if (typeof body?.ready === "boolean") return body.ready;
  throw new Problem(refusal(response.status));
}

async function* serverEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Problem("The connection closed before the reply ended.");
    const events = (rest + value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}
