window.firstQuery = location.search.slice(1);

/** Keeps a choice in the address, for a reload. */
window.remember = (name, value) => {
  const address = new URL(location);
  value ? address.searchParams.set(name, value) : address.searchParams.delete(name);
  history.replaceState(null, "", address);
};

// A tab takes no clicks until its fields are filled, as the filling would undo them.
window.tabOpening = (name) => {
  remember("tab", name);
  document.body.dataset.opening = name;
};
window.tabOpened = (name) => {
  if (document.body.dataset.opening === name) delete document.body.dataset.opening;
};

// Typing into a dropdown replaces its text, rather than adding to it.
document.addEventListener("focusin", ({ target }) => target.matches?.("input[role=combobox]") && target.select());

// Two faults of Gradio's: its upload area is named with other words than it shows, so voice control can't find it,
// and a message's header is a button around a button.
function repairRoles() {
  for (const area of document.querySelectorAll("button.upload-container[aria-label]")) area.removeAttribute("aria-label");
  for (const header of document.querySelectorAll(".toast-header[role]")) ["role", "tabindex"].forEach((name) => header.removeAttribute(name));
}
new MutationObserver(repairRoles).observe(document.body, { subtree: true, childList: true });
repairRoles();
