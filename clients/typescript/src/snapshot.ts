/**
 * The route map's snapshots, and the rule that finds a record's owner in one.
 *
 * A partition's seal is an end offset that the route map has recorded. A claim starts and ends only at the current
 * seal, and the seal only rises. The owner of a record below the seal can therefore never change. All versions of a
 * service agree on that owner, however old their snapshots are.
 */

import { asObject, asText, MalformedReply, parseObject } from "./reply.js";

export const BASELINE = "baseline";

/** An offset for each partition. A partition that is not listed did not exist yet, so its offset is 0. */
type Offsets = ReadonlyMap<number, bigint>;

/** Assigns the offsets from `start` up to `end` to a sandbox. `end` is null while the claim is open. */
interface Claim {
  sandbox: string;
  start: Offsets;
  end: Offsets | null;
}

/** The seals and claims of one topic at one moment. */
export interface Snapshot {
  /** An id that changes when the service is reset. */
  store: string;
  sealed: Offsets;
  /** The claims of each routing key. */
  claims: ReadonlyMap<string, readonly Claim[]>;
}

export const EMPTY: Snapshot = { store: "", sealed: new Map(), claims: new Map() };

/** Parses the route map's reply. Throws MalformedReply unless it is a complete snapshot of this service and topic. */
export function parseSnapshot(reply: string, service: string, topic: string): Snapshot {
  const document = parseObject(reply);
  if (document.get("service") !== service) {
    throw new MalformedReply();
  }
  const listed = document.get("claims");
  if (!Array.isArray(listed)) {
    throw new MalformedReply();
  }
  const claims = new Map<string, Claim[]>();
  for (const claim of listed.map(asObject)) {
    const key = asText(claim.get("key"));
    const sandbox = asText(claim.get("sandbox"));
    const start = asObject(claim.get("start"));
    const end = claim.get("end") ?? null;
    if (start.has(topic)) {
      const ofKey = claims.get(key) ?? [];
      ofKey.push({
        sandbox,
        start: parseOffsets(start.get(topic)),
        end: end === null ? null : parseOffsets(asObject(end).get(topic) ?? {}),
      });
      claims.set(key, ofKey);
    }
  }
  const sealed = parseOffsets(asObject(document.get("sealed")).get(topic));
  return { store: asText(document.get("store")), sealed, claims };
}

export function isSealedIn(snapshot: Snapshot, partition: number, offset: bigint): boolean {
  return offset < (snapshot.sealed.get(partition) ?? 0n);
}

/** Returns BASELINE or a sandbox's id, or null if only a newer snapshot can name the owner. */
export function ownerIn(snapshot: Snapshot, partition: number, offset: bigint, key: string | null): string | null {
  if (key === null) {
    return BASELINE;
  }
  if (!isSealedIn(snapshot, partition, offset)) {
    return null;
  }
  const covers = ({ start, end }: Claim): boolean =>
    (start.get(partition) ?? 0n) <= offset && (end === null || offset < (end.get(partition) ?? 0n));
  // The search starts at the newest claim, because most lookups are for recent records.
  return snapshot.claims.get(key)?.findLast(covers)?.sandbox ?? BASELINE;
}

function parseOffsets(partitions: unknown): Offsets {
  const offsets = new Map<number, bigint>();
  for (const [partition, value] of asObject(partitions)) {
    const offset = asText(value);
    if (!/^[0-9]{1,10}$/.test(partition) || !/^[0-9]{1,19}$/.test(offset)) {
      throw new MalformedReply();
    }
    offsets.set(Number(partition), BigInt(offset));
  }
  return offsets;
}
