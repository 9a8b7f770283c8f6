// `planner.usage` again, so that a drag needs no round trip. A browser test holds the two equal.
export function usage({ needs, devices, memories, host }, placement) {
  const used = memories.map(() => ({ weights: 0, cache: 0, working: 0, upload: 0, uploads: 0 }));
  let staging = 0;
  placement.forEach((index, unit) => {
    const { home, compute } = devices[index];
    const shared = home === devices[placement[0]].home ? needs.tied[unit] : 0;
    const there = used[compute];
    used[home].weights += needs.weights[unit] - shared;
    there.cache += needs.cache[unit];
    there.working = Math.max(there.working, needs.working[unit]);
    if (home === compute) return;
    staging = Math.max(staging, compute === host ? needs.largest[unit] : needs.streamed[unit]);
    if (compute === host) return;
    there.uploads = Math.max(there.uploads, there.upload + needs.streamed[unit]);
    there.upload = needs.streamed[unit];
  });
  used[host].working += staging;
  return used.map(({ weights, cache, working, uploads }) => ({
    weights,
    cache,
    working: working + uploads,
    total: weights + cache + working + uploads,
  }));
}

export function size(bytes) {
  const power = [4, 3, 2, 1].find((p) => bytes >= 1024 ** p) ?? 0;
  const value = bytes / 1024 ** power;
  const digits = !power || value >= 100 ? 0 : value >= 10 ? 1 : 2;
  return `${Number(value.toFixed(digits))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
