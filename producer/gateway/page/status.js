// The status line. It shows the first of these that is set, each as `{ text, isError }`.
const messages = {
  progress: null,  // What the job under way is doing.
  notice: null,  // Why a job could not be sent, or cannot be.
  closing: null,  // How the reply on screen ended.
};

const line = document.getElementById("status");
const caption = document.getElementById("caption");

export function setStatus(changes) {
  const { progress, notice, closing } = Object.assign(messages, changes);
  const shown = progress ?? notice ?? closing;
  const text = shown?.text ?? "";
  // A screen reader would read out the same words again.
  if (line.textContent !== text) line.textContent = text;
  line.classList.toggle("error", Boolean(shown?.isError));
  // While the line has other news, the closing status stands above its reply.
  caption.hidden = !closing || closing === shown;
  caption.textContent = caption.hidden ? "" : `Last reply: ${closing.text}`;
}
