// `planner.usage` again, so that a drag needs no round trip. A browser test holds the two equal.
export function usage({ needs, devices, memories, host, disk }, placement, experts) {
  const empty = { weights: 0, cache: 0, working: 0, upload: 0, uploads: 0, fetched: 0 };
  const used = memories.map(() => ({ ...empty }));
  let [staging, reading] = [0, 0];
  experts.forEach((index, unit) => {
    if (!needs.experts[unit]) return;
    const { home, compute } = devices[index];
    const there = used[compute];
    used[home].weights += needs.experts[unit];
    if (compute !== devices[placement[unit]].compute)
      there.working = Math.max(there.working, needs.experts_working[unit]);
    if (home !== compute) there.fetched = Math.max(there.fetched, needs.experts_fetched[unit]);
    if (home === disk) reading = Math.max(reading, needs.experts_read[unit]);
  });
  placement.forEach((index, unit) => {
    const { home, compute } = devices[index];
    const shared = home === devices[placement[0]].home ? needs.tied[unit] : 0;
    const there = used[compute];
    used[home].weights += needs.weights[unit] - needs.experts[unit] - shared;
    there.cache += needs.cache[unit];
    there.working = Math.max(there.working, needs.working[unit]);
    if (home === compute) return;
    staging = Math.max(staging, compute === host ? needs.largest[unit] : needs.streamed[unit]);
    if (compute === host) return;
    there.uploads = Math.max(there.uploads, there.upload + needs.streamed[unit]);
    there.upload = needs.streamed[unit];
  });
  used[host].working += staging + reading;
  return used.map(({ weights, cache, working, uploads, fetched }) => ({
    weights,
    cache,
    working: working + uploads + fetched,
    total: weights + cache + working + uploads + fetched,
  }));
}

export function size(bytes) {
  const power = [4, 3, 2, 1].find((p) => bytes >= 1024 ** p) ?? 0;
  const value = bytes / 1024 ** power;
  const digits = !power || value >= 100 ? 0 : value >= 10 ? 1 : 2;
  return `${Number(value.toFixed(digits))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
