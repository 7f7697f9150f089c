// One caller's chat in the browser's storage.
//
// Each turn is an item of its own, `chat/CALLER/ID`, so two tabs never write over each other's
// turns. A caller is the node's keyed digest of an API key, which tells nothing of the key.

const VERSION = 1;

// The format that had no version: a whole chat in one item, and nobody's. It becomes the chat of
// the first caller to come. It is read where it lies, as there may be no room for a copy.
const WHOLE = "conversation";
const WHOLE_OWNER = "conversation-owner";

// The tab that gets an answer stores it this often, which tells the others that it is still there.
export const RENEW_MS = 1000;

export const isUnderWay = (turn) => Math.abs(Date.now() - turn.renewed) < 5 * RENEW_MS;

const prefixOf = (caller) => `chat/${caller}/`;

const encoded = ({ reading, cutOff, ...turn }) => JSON.stringify({ version: VERSION, ...turn });

function turnsOfWhole({ turns, first, model }) {
  return turns.map(({ reading, ...turn }, index) => ({
    ...turn,
    id: `whole-${index}`,
    order: index,
    ...(index === turns.length - 1 && { model, since: `whole-${first}` }),
    refused: turn.failed && !turn.note.startsWith("The node does not answer"),
  }));
}

function isTurn({ id, order, question, text, reasoning, images, drafts }) {
  const strings = [id, question, text, reasoning, ...images].every((each) => typeof each === "string");
  return strings && Number.isFinite(order) && drafts.every(Array.isArray);
}

// The item's turns, or null if they cannot be read.
function decoded(name, item) {
  try {
    const value = JSON.parse(item);
    const turns = name === WHOLE ? turnsOfWhole(value) : value.version === VERSION && [value];
    return turns.every(isTurn) ? turns : null;
  } catch {
    return null;
  }
}

// Returns whether there was room.
function store(storage, name, item) {
  try {
    storage.setItem(name, item);
    return true;
  } catch {
    return false;
  }
}

export class Chat {
  turns = [];
  unreadable = 0; // items that are left as they are
  #prefix;
  #seen = new Map(); // by name: the item as this tab last read or wrote it, and its turns
  #unkept = new Map(); // the same, of items for which there was no room
  #cleared; // the names and items that Clear removed last

  constructor(caller) {
    this.caller = caller;
    this.#prefix = prefixOf(caller);
    this.#cleared = JSON.parse(sessionStorage.getItem(this.#prefix));
    this.load();
  }

  get isFull() {
    return this.#unkept.size > 0;
  }

  get canUndo() {
    return this.#cleared !== null;
  }

  #ownsWhole() {
    if (localStorage.getItem(WHOLE) === null) return false;
    if (localStorage.getItem(WHOLE_OWNER) === null) store(localStorage, WHOLE_OWNER, this.caller);
    return (localStorage.getItem(WHOLE_OWNER) ?? this.caller) === this.caller;
  }

  // A turn stays the same object until another tab changes it.
  load() {
    const names = Object.keys(localStorage).filter((name) => name.startsWith(this.#prefix));
    const entries = [...(this.#ownsWhole() ? [WHOLE] : []), ...names].map((name) => {
      const [item, seen] = [localStorage.getItem(name), this.#seen.get(name)];
      return [name, seen?.item === item ? seen : { item, turns: decoded(name, item) }];
    });
    const before = this.#seen;
    this.#seen = new Map(entries);
    for (const name of this.#unkept.keys()) if (before.get(name) !== this.#seen.get(name)) this.#unkept.delete(name);
    const all = [...this.#seen.values(), ...this.#unkept.values()];
    const latest = new Map(all.flatMap(({ turns }) => turns ?? []).map((turn) => [turn.id, turn]));
    this.turns = [...latest.values()].sort((a, b) => a.order - b.order || (a.id < b.id ? -1 : 1));
    this.unreadable = all.filter(({ turns }) => !turns).length;
  }

  #put(name, item, turns) {
    const fits = store(localStorage, name, item);
    (fits ? this.#seen : this.#unkept).set(name, { item, turns });
    if (fits) this.#unkept.delete(name);
  }

  begin(question, images) {
    this.load();
    const order = Math.max(Date.now(), (this.turns.at(-1)?.order ?? 0) + 1);
    const id = crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
    const turn = { id, order, question, images, text: "", reasoning: "", drafts: [] };
    this.#put(this.#prefix + id, encoded(turn), [turn]);
    this.load();
    return turn;
  }

  // Returns false, and stores nothing, if another tab has cleared the turn or gone on with it.
  keep(turn, underWay) {
    this.load();
    if (!this.turns.includes(turn)) return false;
    turn.renewed = underWay ? Date.now() : 0;
    this.#put(this.#prefix + turn.id, encoded(turn), [turn]);
    return true;
  }

  // An item leaves before it is stored again, since there may be no room for two.
  giveTo(caller) {
    this.load();
    for (const [name, { item }] of this.#seen) {
      if (name === WHOLE) continue;
      localStorage.removeItem(name);
      const moved = store(localStorage, name.replace(this.#prefix, prefixOf(caller)), item);
      if (!moved) store(localStorage, name, item);
    }
    if (this.#seen.has(WHOLE)) store(localStorage, WHOLE_OWNER, caller);
  }

  // What is cleared lasts only as long as the tab, and takes none of the chats' room.
  clear() {
    this.load();
    this.#cleared = [...new Map([...this.#seen, ...this.#unkept])].map(([name, { item }]) => [name, item]);
    sessionStorage.removeItem(this.#prefix);
    store(sessionStorage, this.#prefix, JSON.stringify(this.#cleared));
    for (const name of this.#seen.keys()) localStorage.removeItem(name);
    if (this.#seen.has(WHOLE)) localStorage.removeItem(WHOLE_OWNER); // last, or another tab would claim it
    this.#unkept.clear();
    this.load();
  }

  // The turns go back among any that have come since.
  undo() {
    for (const [name, item] of this.#cleared) {
      if (name === WHOLE) store(localStorage, WHOLE_OWNER, this.caller);
      this.#put(name, item, decoded(name, item));
    }
    this.#cleared = null;
    sessionStorage.removeItem(this.#prefix);
    this.load();
  }
}
