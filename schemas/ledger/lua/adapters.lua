-- Keeping a job to one version of its LoRA adapter. Each is a pair: its name and its fingerprint.
--
-- Only a worker can tell whether it has a version, by looking. So one that lacks it hands the job
-- back with a refusal, and the job is parked for the others. It fails once all of them have refused.

local Adapters = {}

local function pin_prefix(job) return Weights.pin_field(job) .. SEPARATOR .. SEPARATOR end

-- The versions that the job must use: the one that it began with, or those that its PIN did.
function Adapters.needed(job, own)
  if own then return { cmsgpack.unpack(own) } end
  local needed, prefix = {}, job.pin and pin_prefix(job)
  local fields = job.pin and call('HGETALL', key('pin', job.pin)) or {}
  for index = 1, #fields, 2 do
    if fields[index]:sub(1, #prefix) == prefix then
      needed[#needed + 1] = { fields[index]:sub(#prefix + 1), fields[index + 1] }
    end
  end
  return needed[1] and needed or nil
end

-- For a job's first chunk. Answers false if its PIN has meanwhile begun with another version.
function Adapters.begin_with(job, adapter)
  local name, fingerprint = unpack(adapter)
  if job.pin then
    local pin, field = key('pin', job.pin), pin_prefix(job) .. name
    call('HSETNX', pin, field, fingerprint)
    call('PEXPIRE', pin, limit(job.model, 'retention', DEFAULT_RETENTION))
    if call('HGET', pin, field) ~= fingerprint then return false end
  end
  call('HSET', job.record, 'adapter', cmsgpack.pack(adapter))
  call('HDEL', job.record, 'refusers', 'refusal')
  return true
end

-- `refusal` is the code and the message to fail the job with. Its holder is not offered it again.
function Adapters.note_refusal(job, refusal)
  local worker, refusers = unpack(call('HMGET', job.record, 'worker', 'refusers'))
  call('HSET', job.record, 'refusers', (refusers or '') .. worker .. '\n', 'refusal', cmsgpack.pack(refusal))
end

function Adapters.refusal_of(job)
  local refusal = call('HGET', job.record, 'refusal')
  return refusal and cmsgpack.unpack(refusal)
end

return Adapters
