// Gradio translates what its components are built with. This does the same, from the same catalogues, for the page's
// own words that handlers send later. It never looks where rows and replies stand.

const OWN_WORDS = `button:not([data-row]), .note, .heading, .facts, th, .phases, .progress-line, .meter, .caption, .by,
  .about, figcaption, summary, small, .toast-title, #top p`;
const NUMBER = /\d(?:[\d,.]*\d)?(?: [KMG]iB| B\b|%)?/g;

/** A catalogue writes each number of a sentence as {}, and in the translation as {1}, {2} and so on. */
window.translated = (text) => {
  const catalogue = window.gradio_config.i18n_translations?.[document.documentElement.lang] ?? {};
  const words = text.trim(), numbers = words.match(NUMBER);
  const pattern = () => catalogue[`page:${words.replace(NUMBER, "{}")}`]?.replace(/\{(\d)\}/g, (_, place) => numbers[place - 1]);
  return text.replace(words, () => catalogue[`page:${words}`] ?? (numbers && pattern()) ?? words);
};

const written = new WeakMap(); // text node → its English, and what it was turned into

function translate(root) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  for (let node = root; node; node = walker.nextNode()) {
    if (node.nodeType !== Node.TEXT_NODE || !node.parentElement?.closest(OWN_WORDS)) continue;
    const english = written.get(node)?.shown === node.data ? written.get(node).english : node.data;
    const shown = translated(english);
    written.set(node, { english, shown });
    if (shown !== node.data) node.data = shown;
  }
}

const observer = new MutationObserver((changes) => {
  for (const change of changes) (change.type === "childList" ? change.addedNodes : [change.target]).forEach(translate);
});

function followLanguage() {
  observer.disconnect();
  if (document.documentElement.lang !== "en") observer.observe(document.body, { subtree: true, childList: true, characterData: true });
  translate(document.body);
  for (const chart of document.querySelectorAll("workbench-chart")) chart.draw();
}

new MutationObserver(followLanguage).observe(document.documentElement, { attributeFilter: ["lang"] });
followLanguage();
