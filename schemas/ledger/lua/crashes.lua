-- Finding poison jobs. When an engine or a worker dies, any of its jobs may be the cause. A job
-- that is in two deaths with no progress between them may be poison. It gets a bisection size: how
-- many such jobs may run together when it runs again. That halves with each death. At 0 the job
-- runs alone, and only a death there uses up an attempt. The worker's half is in poison_jobs.py.

local Crashes = {}

local POISON_LOSSES = 2
local CLEARING_TOKENS = 16 -- A job that has published this many since its last loss is not poison.

-- How many more tokens would clear the job. `lost_at` is how many it had at its last loss.
function Crashes.tokens_to_clear(job)
  local lost_at = tonumber(call('HGET', job.record, 'lost_at'))
  return CLEARING_TOKENS - (lost_at and count_tokens(job) - lost_at or 0)
end

local function count_loss(job)
  if Crashes.tokens_to_clear(job) <= 0 then
    job.losses = 0
    call('HDEL', job.record, 'crowd', 'strike_limit')
  end
  job.losses = job.losses + 1
  call('HSET', job.record, 'losses', job.losses, 'lost_at', count_tokens(job))
  return true
end

local function fail_or_hand_over(job, now, count)
  local size, max_attempts = unpack(call('HMGET', job.record, 'crowd', 'strike_limit'))
  max_attempts = tonumber(max_attempts)
  if max_attempts and call('HINCRBY', job.record, 'strikes', 1) >= max_attempts then
    local times = max_attempts == 1 and 'once' or max_attempts .. ' times'
    local message = 'the engine died ' .. times .. ' running only this job'
    Endings.fail(job, now, 'too_many_attempts', message)
  else
    size = math.min(tonumber(size) or count, count)
    call('HSET', job.record, 'crowd', math.floor(size / 2))
    Queue.hand_over(job)
  end
end

function Crashes.died_together(jobs, now)
  local poison = {}
  for _, job in ipairs(jobs) do
    if Endings.contained(job.id, count_loss, job) then
      if job.losses < POISON_LOSSES then
        Endings.contained(job.id, Queue.hand_over, job)
      else
        poison[#poison + 1] = job
      end
    end
  end
  -- Last, and so in front: the next trial runs on the new engine before it has other jobs to lose.
  for _, job in ipairs(poison) do
    Endings.contained(job.id, fail_or_hand_over, job, now, #poison)
  end
end

function Crashes.may_be_poison(job)
  return job.losses >= POISON_LOSSES and Crashes.tokens_to_clear(job) > 0
end

return Crashes
