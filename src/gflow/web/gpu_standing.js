// What keeps new jobs off a GPU. The cards, the count of free GPUs and the timeline all go by this.

import { moment, now } from "./format.js";

const OUT_OF_USE = true;

function firstObstacle(gpu, info, reservation) {
  if (gpu.jobs.length) return [gpu.jobs[0].shared ? "Shared" : "Busy", "running"];
  if (gpu.drained) return ["Drained", "failed", OUT_OF_USE];
  if (gpu.fault) return ["Unreadable", "failed", OUT_OF_USE];
  if (gpu.not_ready) return ["Not ready", "failed", OUT_OF_USE];
  if (gpu.mig_mode) return ["Split", "cancelled", OUT_OF_USE];
  if (gpu.outside_pids.length || !gpu.available) return ["Outside use", "timeout", OUT_OF_USE];
  if (gpu.restricted) return ["Restricted", "cancelled", OUT_OF_USE];
  if (gpu.reservation || reservation?.start <= now()) return ["Reserved", "hold"];
  if (info.draining) return ["Drained", "cancelled", OUT_OF_USE];
  return gpu.held_for == null ? null : ["Held", "hold"];
}

/** The GPUs that jobs can be given, each with its lane of the timeline and its standing, in ginfo's order of causes. */
export function gpusOf(info, { lanes }) {
  const withInstances = new Set(info.gpus.map((gpu) => gpu.mig_instance_of));
  const withStanding = (gpu) => {
    const lane = lanes.find((each) => each.gpu === gpu.index) ?? { bars: [] };
    const obstacle = firstObstacle(gpu, info, lane.reservation);
    const free = lane.reservation ? [`Free until ${moment(lane.reservation.start)}`, "timeout"] : ["Free", "finished"];
    const [word, tone, isOutOfUse] = obstacle ?? free;
    return { ...gpu, lane, standing: { word, tone, isOutOfUse, isFree: !obstacle } };
  };
  return info.gpus.filter((gpu) => !withInstances.has(gpu.index)).map(withStanding);
}
