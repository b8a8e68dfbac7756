// Makes an element. Strings among its children stay text, so a model's output is never markup.
export function element(tag, children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}
