// Requests to the gallery's server. Ids and filters go in the body, so that no address or history holds them.

let token = location.hash.slice(1) || sessionStorage.getItem("token") || "";
history.replaceState(null, "", "/");

export async function ask(view, request = {}) {
  let response;
  try {
    response = await fetch(`/api/${view}`, {
      method: "POST",
      cache: "no-store",
      headers: { Authorization: `Bearer ${token}` },
      body: JSON.stringify(request),
    });
  } catch {
    throw new Error("The gallery does not answer. Is 'encdb ui' still running?");
  }
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error);
  if (reply.token) sessionStorage.setItem("token", (token = reply.token));
  return reply;
}

export function encoded(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",").pop());
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

export function save(name, base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
