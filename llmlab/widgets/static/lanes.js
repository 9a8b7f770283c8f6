// The device split's strips: one for the units, and one for the experts of those that have some.
//
// A `split` has each unit's device, as an index into the state's `devices`. In a model with experts
// it goes on with each unit's experts: their own device, WITH_BLOCK, or null where there are none.
import { stretches, unitName } from "./common.js";

export const WITH_BLOCK = -1;

export const splitOf = ({ placement, experts }) => [...placement, ...(experts ?? [])];

// The arguments of the action "move".
export function moveOf({ units, devices, experts }, split) {
  const names = split.map((index) => devices[index]?.name ?? null);
  const n = units.length;
  return { devices: names.slice(0, n), ...(experts && { experts: names.slice(n) }) };
}

// Where each unit's experts are, or null.
export function expertDevices(n, split) {
  return split.slice(n).map((own, unit) => (own === WITH_BLOCK ? split[unit] : own));
}

// A lane has:
// - `members`, the units that it has a place for, in order;
// - `devicesIn(split)`, a device or null for each unit;
// - `follows(split, unit)`, whether that device is only its block's;
// - `put(split, deviceFor)`, the split after each member gets `deviceFor(unit)`, if that is defined;
// - `slide`, the same for a boundary: experts that it brings back to their block follow it again;
// - `words(first, last)`, its name for those units.
export function lanesOf({ units, experts }) {
  const n = units.length;
  const rangeWords = (first, last) =>
    first === last ? unitName(units[first]) : `${units[first]} to ${units[last]}`;
  const put = (split, deviceFor) => split.map((now, i) => (i < n ? (deviceFor(i) ?? now) : now));
  const ofUnits = {
    name: "units",
    title: "Units",
    members: units.map((_, unit) => unit),
    devicesIn: (split) => split.slice(0, n),
    follows: () => false,
    put,
    slide: put,
    words: rangeWords,
  };
  if (!experts) return [ofUnits];
  const members = ofUnits.members.filter((unit) => experts[unit] !== null);
  const putExperts = (split, deviceFor) =>
    split.map((now, i) => (i < n || now === null ? now : (deviceFor(i - n) ?? now)));
  const ofExperts = {
    name: "experts",
    title: "Experts",
    members,
    devicesIn: (split) => expertDevices(n, split),
    follows: (split, unit) => split[n + unit] === WITH_BLOCK,
    put: putExperts,
    slide: (split, deviceFor) =>
      putExperts(split, (unit) => (deviceFor(unit) === split[unit] ? WITH_BLOCK : deviceFor(unit))),
    words(first, last) {
      const within = members.filter((unit) => unit >= first && unit <= last);
      return `the experts of ${rangeWords(within[0], within.at(-1))}`;
    },
  };
  return [ofUnits, ofExperts];
}

// Stretches of neighbours that are alike, as {first, last, device, follows}.
export function bandsOf(lane, split) {
  const devices = lane.devicesIn(split);
  const keys = devices.map((device, unit) => `${device} ${lane.follows(split, unit)}`);
  return stretches(keys)
    .map(({ first, last }) => ({ first, last, device: devices[first], follows: lane.follows(split, first) }))
    .filter(({ device }) => device !== null);
}

// The positions at which a boundary can rest: before each member, and after the last.
export const stopsOf = ({ members }) => [...members, members.at(-1) + 1];

export const nearest = (positions, x) =>
  positions.reduce((best, each) => (Math.abs(each - x) <= Math.abs(best - x) ? each : best));

// A range {anchor, focus} of units, as one of places among the lane's members, and the way back.
export function amongMembers({ members }, picked) {
  const place = (unit) => members.indexOf(nearest(members, unit));
  return picked && { anchor: place(picked.anchor), focus: place(picked.focus) };
}

export function amongUnits({ members, name }, places) {
  return places && { lane: name, anchor: members[places.anchor], focus: members[places.focus] };
}
