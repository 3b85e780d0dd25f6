// A Copy button's handler. A page served over plain HTTP has no navigator.clipboard, so there the text is selected.
const text = document.getElementById(this.dataset.copies);
const say = (words) => {
  this.dataset.label ??= this.textContent;
  this.textContent = words;
  setTimeout(() => (this.textContent = this.dataset.label), 2000);
};
const select = () => {
  text.closest("details")?.setAttribute("open", "");
  getSelection().selectAllChildren(text);
  say(document.execCommand("copy") ? "Copied" : "Selected: now copy it");
};
if (navigator.clipboard) navigator.clipboard.writeText(text.textContent).then(() => say("Copied"), select);
else select();
