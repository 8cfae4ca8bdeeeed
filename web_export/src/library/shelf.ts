/** Keeping an export's shards in the browser's Cache Storage, which may refuse at any time. */

export class Shelf {
  private constructor(private readonly cache: globalThis.Cache) {}

  /** The shelf of the export at `base`, without the shards of earlier exports at that address. */
  static async open(base: URL, shards: URL[]): Promise<Shelf | undefined> {
    try {
      const cache = await caches.open(`disco-weights-1 ${base}`);
      const wanted = new Set(shards.map(String));
      const stale = (await cache.keys()).filter(({ url }) => !wanted.has(url));
      await Promise.all(stale.map((request) => cache.delete(request)));
      return new Shelf(cache);
    } catch {
      return undefined; // Node, plain HTTP and some private windows have no such storage
    }
  }

  get(url: URL): Promise<ArrayBuffer | undefined> {
    return this.cache
      .match(url)
      .then((response) => response?.arrayBuffer())
      .catch(() => undefined);
  }

  /** A full disk only means another download next time. */
  put(url: URL, content: ArrayBuffer): Promise<void> {
    return this.cache.put(url, new Response(content)).catch(() => undefined);
  }
}
