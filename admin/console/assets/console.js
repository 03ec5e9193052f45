// The server draws every page. This keeps it fresh, confirms what cannot be undone, and adds keys.
"use strict";
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const root = document.documentElement;

function switchTheme() {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.postriderTheme = root.dataset.theme = dark ? "light" : "dark";
}

// morph edits old to match next, so that focus, scrolling and ticks survive. An element with a
// data-key only ever stands for that key: a tick or a focused button never passes to another row.
function morph(old, next) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== next.data) old.data = next.data;
    return;
  }
  if (old.hasAttribute("data-keep")) return;
  for (const { name } of [...old.attributes]) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const rest = [...old.childNodes];
  for (const child of [...next.childNodes]) {
    const at = rest.findIndex((o) => o.dataset?.key === child.dataset?.key && o.nodeName === child.nodeName);
    const node = at < 0 ? child : rest.splice(at, 1)[0];
    if (at !== 0) old.insertBefore(node, rest[0] ?? null);
    if (at >= 0) morph(node, child);
  }
  rest.forEach((gone) => gone.remove());
}

const setLive = (state) => (one("#live").textContent = one("#live").dataset.state = state);
const isPaused = () => one("#live").dataset.state === "Paused";
// The overview goes on in a hidden tab, so that its charts have no holes.
const isBusy = () => isPaused() || (document.hidden && !one(".charts")) || one("dialog[open], .feed:hover, .feed:focus-within") || getSelection().toString();

async function refresh() {
  try {
    if (isBusy()) return;
    const response = await fetch(location.href, { headers: { "Postrider-Refresh": "1" }, signal: AbortSignal.timeout(30000) });
    const next = new DOMParser().parseFromString(await response.text(), "text/html");
    if (isBusy()) return;
    if (!one("#main", next)) return setLive(response.status === 401 ? "Signed out" : "Offline");
    const focused = document.activeElement; // a row that moves loses the focus
    for (const part of ["#main", "#menu"]) morph(one(part), one(part, next));
    countSelected();
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
    setLive("Live");
  } catch {
    if (!isPaused()) setLive("Offline");
  } finally {
    setTimeout(refresh, 2000);
  }
}

function countSelected() {
  if (!one("#bulk")) return;
  const boxes = all("[form=bulk]"), ticked = boxes.filter((box) => box.checked);
  const count = ticked.reduce((sum, box) => sum + Number(box.dataset.count), 0);
  const subject = `${count.toLocaleString("en")} message${count === 1 ? "" : "s"}`;
  one("#selected").textContent = count ? `${subject} selected` : "Select all";
  Object.assign(one("#all"), { checked: ticked.length === boxes.length, indeterminate: count > 0 && ticked.length < boxes.length });
  for (const button of all("#bulk [name=do]")) {
    button.disabled = !count;
    button.dataset.subject = subject;
  }
}

function confirmFirst(event) {
  const button = event.submitter, dialog = one("#confirm");
  if (!button?.dataset.warning) return;
  event.preventDefault();
  const fields = [...new FormData(event.target, button)];
  one("div[hidden]", dialog).replaceChildren(...fields.map(([name, value]) => Object.assign(document.createElement("input"), { type: "hidden", name, value })));
  one("h2", dialog).textContent = `${button.textContent} ${button.dataset.subject}?`;
  one("p", dialog).textContent = button.dataset.warning;
  one(".solid", dialog).textContent = button.textContent;
  one("label", dialog).hidden = one("[name=reason]", dialog).disabled = !("reason" in button.dataset);
  dialog.showModal();
}

const rowSelector = "tbody tr, [data-row]";
function moveRow(step) {
  const rows = all(rowSelector).filter((row) => one("a, button", row));
  const at = rows.indexOf(document.activeElement.closest(rowSelector));
  const row = rows[at < 0 ? 0 : at + step];
  if (row) one("a, button", row).focus();
}

const keys = {
  "/": () => (one("#search").focus(), one("#search").select()),
  "?": () => one("#help").showModal(),
  j: () => moveRow(1),
  k: () => moveRow(-1),
  x: () => document.activeElement.closest(rowSelector)?.querySelector("[form=bulk]")?.click(),
  b: () => one("#bulk [name=do]:enabled")?.focus(),
  l: () => setLive(isPaused() ? "Live" : "Paused"),
  t: switchTheme,
};

let goingUntil = 0;
function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || one("dialog[open]")) return;
  if (event.target.matches("input:not([type=checkbox])")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const going = Date.now() < goingUntil;
  goingUntil = !going && event.key === "g" ? Date.now() + 3000 : 0;
  const run = going ? () => all("[data-go]").find((link) => link.dataset.go === event.key)?.click() : keys[event.key];
  if (!run) return;
  event.preventDefault();
  run();
}

addEventListener("DOMContentLoaded", () => {
  if (!one("#main")) return; // the page to sign in
  history.replaceState(null, ""); // a reload must not post a failed form again
  addEventListener("keydown", onKey);
  addEventListener("submit", confirmFirst);
  addEventListener("change", ({ target }) => {
    if (target.id === "all") all("[form=bulk]").forEach((box) => (box.checked = target.checked));
    countSelected();
  });
  all("[data-close]").forEach((button) => (button.onclick = () => button.closest("dialog").close()));
  one("#live").onclick = keys.l;
  one("#theme").onclick = keys.t;
  one("#keys").onclick = keys["?"];
  countSelected();
  setTimeout(refresh, 1000);
});

if (localStorage.postriderTheme) root.dataset.theme = localStorage.postriderTheme;
