// What outlasts a reload of this tab. If the browser refuses to store it, the page works without.

function stored(name) {
  const attempt = (use) => {
    try {
      return use(sessionStorage);
    } catch {
      return null;
    }
  };
  return {
    read: () => attempt((storage) => JSON.parse(storage.getItem(name))),
    // Returns true if the value was stored.
    write: (value) => attempt((storage) => {
      storage.setItem(name, JSON.stringify(value));
      return true;
    }),
  };
}

// The number is the version of the format.
export const storedKey = stored("tokenspool.key.1");
export const storedRun = stored("tokenspool.run.2");
export const storedReply = stored("tokenspool.reply.1");
