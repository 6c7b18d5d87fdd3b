// Fetches the page again every second, and swaps its content in, which keeps the scroll position.
async function refresh() {
  const began = performance.now();
  // Not in a hidden tab, and not while some text is being selected.
  if (!document.hidden && getSelection().isCollapsed) {
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(10000) });
      const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
      const content = fresh.querySelector("main").childNodes;
      const offsets = [...document.querySelectorAll(".scroll")].map((each) => each.scrollLeft);
      document.querySelector("main").replaceChildren(...content);
      document.querySelectorAll(".scroll").forEach((each, i) => (each.scrollLeft = offsets[i]));
      document.title = fresh.title;
      document.body.classList.remove("stale");
    } catch {
      document.body.classList.add("stale");
    }
  }
  // A large job's status takes the coordinator's time, so a page asks for at most a tenth of it.
  setTimeout(refresh, Math.max(1000, Math.min(10 * (performance.now() - began), 30000)));
}
setTimeout(refresh, 1000);
