-- A tenant's limits and its usage. Limits are checked in the call that accepts a job, and usage is
-- added in the call that ends it. So no race can pass a limit, and each ending counts exactly once.
-- schemas/tenants.py has the formats.

local Tenants = {}

local DAY = 24 * 3600 * 1000
local USAGE_FORMAT, USAGE_DAYS = 1, 400
local RANKS = { low = 1, normal = 2, high = 3 }

local function today() return math.floor(clock() / DAY) end

-- A job with no tenant has none, and nor has a tenant for which no key was ever made.
local function limits_of(tenant)
  if not tenant then return nil end
  local tag = 'tenant:' .. tenant
  if known[tag] == nil then
    local stored = call('HGET', 'tokenspool:tenants', tenant)
    known[tag] = stored and cjson.decode(stored)
  end
  return known[tag]
end

-- A model is named by its own name, or as BASE:NAME for one of its adapters.
local function names_model(list, model)
  for _, item in ipairs(list) do
    if item == model or item:sub(1, #model + 1) == model .. ':' then return true end
  end
end

function Tenants.default_priority(tenant)
  local limits = limits_of(tenant)
  return limits and limits.priority == 'low' and 'low' or 'normal'
end

-- Why the tenant may not have this job now, if it may not. QUOTA has the seconds to wait.
function Tenants.refusal(tenant, model, priority)
  local limits = limits_of(tenant)
  if not limits then return nil end
  local who = 'the tenant ' .. tenant
  if limits.models and not names_model(limits.models, model) then
    return 'FORBIDDEN ' .. who .. ' may not use this model'
  end
  if RANKS[priority] > RANKS[limits.priority] then
    return 'FORBIDDEN ' .. who .. ' may ask for no higher priority than ' .. limits.priority
  end
  local tokens = limits.tokens_per_day
  if tokens and (tonumber(call('HGET', key('usage', today()), 'tokens ' .. tenant)) or 0) >= tokens then
    return string.format('QUOTA %d %s has used its %d tokens for the day, which ends at 00:00 UTC',
      math.ceil((DAY - clock() % DAY) / 1000), who, tokens)
  end
  if limits.max_jobs and call('ZCARD', Index.key('unfinished', tenant)) >= limits.max_jobs then
    Index.prune('unfinished', tenant)
    return string.format('QUOTA 1 %s is at its limit of %d queued and running jobs',
      who, limits.max_jobs)
  end
end

local function add_usage(sums)
  local usage = key('usage', today())
  if call('HSETNX', usage, 'format', USAGE_FORMAT) == 1 then
    call('PEXPIRE', usage, USAGE_DAYS * DAY)
  end
  for whose, sum in pairs(sums) do
    call('HINCRBY', usage, 'jobs ' .. whose, sum.jobs)
    call('HINCRBY', usage, 'prompt_tokens ' .. whose, sum.prompt)
    call('HINCRBY', usage, 'completion_tokens ' .. whose, sum.completion)
    if sum.tenant then call('HINCRBY', usage, 'tokens ' .. sum.tenant, sum.prompt + sum.completion) end
  end
end

function Tenants.count(job, prompt_tokens, completion_tokens)
  local sums, whose = known.usage or {}, (job.tenant or '') .. ' ' .. job.model
  local sum = sums[whose] or { tenant = job.tenant, jobs = 0, prompt = 0, completion = 0 }
  sum.jobs, sum.prompt = sum.jobs + 1, sum.prompt + prompt_tokens
  sum.completion, sums[whose] = sum.completion + completion_tokens, sum
  if not known.usage then add_usage(sums) end
end

-- The jobs that `act` ends are added together, which costs less. It must raise no error.
function Tenants.counting_together(act)
  known.usage = {}
  act()
  if next(known.usage) then add_usage(known.usage) end
  known.usage = nil
end

-- Of the last `args[1]` days, those that have usage. Each is a number of days since 1970.
function Tenants.usage_days(_, args)
  local days = {}
  for day = today() - math.min(tonumber(args[1]) or USAGE_DAYS, USAGE_DAYS) + 1, today() do
    if call('EXISTS', key('usage', day)) == 1 then days[#days + 1] = day end
  end
  return days
end

return Tenants
