-- The ledger: every change of a job's state is one atomic call of a function in this folder.
--
-- Redis takes a library as one text, so `ledger.source()` joins the files. This one comes first, and
-- its locals are in scope everywhere. Each of the others returns one table, such as `Queue`.
--
-- Keys, each under `tokenspool:`. What a user names always comes last, so names cannot collide.
--
--   job:<id>                hash     the record (below)
--   stream:<id>             stream   the chunks, as entries 1-0, 2-0, ...
--   tokens:<id>             string   the token ids that the chunks cover, 4 bytes each
--   part:<seq>:<lease id>   string   what has arrived of a chunk that is sent in parts
--   done:<name>             stream   the ids of finished jobs that asked for NOTIFY <name>
--   queue:<model><suffix>   list     Celery's messages; one list for each queue (see queue.lua)
--   waiting:<queue>:<model>      zset   the jobs on that list, by their place
--   backlog:<priority>:<model>   zset   the jobs that wait behind that list, by age
--   group[@<tenant>]:<priority>:<model><separator><name>   zset   one group's part of the backlog
--   turns[@<tenant>]:<priority>:<model>   zset   a tenant's groups there, by whose turn is next
--   tenant-turns:<priority>:<model>       zset   the tenants there, likewise
--   resuming:<model>        hash     the started jobs that are on a list again -> its queue
--   affinity[@<tenant>]:<model><separator><key>   string   the worker and the job that last had this key
--   offers:<worker>         channel  jobs that this worker should claim (see routing.lua)
--   deadlines:<model>       zset     the queued jobs that have EXPIRES, by deadline
--   leases:<model>          zset     the jobs that a worker holds, by the end of their lease
--   parked:<model>          hash     jobs that need another worker -> the weights that they need
--   pin:<name>              hash     a model -> the fingerprint on which jobs with this PIN run, and their adapters'
--   caller:<name>           set      the unfinished jobs with this CALLER (see jobs.lua)
--   callers                 zset     the callers that have a LEASE, by its end
--   unread                  zset     finished jobs kept for a consumer group (see endings.lua)
--   unfinished:[<tenant>], failed:[<tenant>]   zset   the jobs to list (see index.lua)
--   unindexed               string   how far the jobs of version 6 have been added to those
--   failures:[<tenant>]     list     notes of the latest failures (see failures.lua)
--   unlogged                list     notes of failures that no worker has logged yet
--   tenants, keys           hash     each tenant's limits, and the API keys (see schemas/tenants.py)
--   usage:<day>             hash     jobs and tokens, by tenant and model (see tenants.lua)
--   events                  hash     exists while Celery's events are on (see events.lua)
--   limits:<model>          hash     retention, max_queued and slots, as its workers set them
--   capacity:<model>        string   the slots of the model's workers, cached for a moment
--   rejected:<model>        list     the last things found in a queue that were not our messages
--   wake:<random>           stream   what a Python client adds to, to interrupt its own XREAD
--   cancelled:<model>       channel  the lease id of each job that is cancelled while it runs
--   copy:                   stream   exists only within a call (see `compact`)
--   models                  set      the models that have unfinished jobs
--   served                  zset     the models that lately had a worker, by when that is forgotten
--   workers, worker:<name>  zset, string   the live workers, and what each last said of itself
--
-- A job's record has these fields. They are stored data, so their names stay as they are.
--
--   always                  format, model, payload, digest, state, submitted, server
--   from submit options     notify, deadline, interval, trace, group, affinity, pin, caller, tenant
--   after a retry           retries
--   only in format 1        usage, which means what `include: ["usage"]` does
--   while it waits          lane (its queue), popped, offered
--   from its first claim    priority, started, seed, weights, seq, first_chunk, length, prompt_tokens
--   with an adapter         adapter (its name and fingerprint), refusers, refusal (see adapters.lua)
--   while it is held        owner (the lease id), worker, strike_limit (the most attempts, if alone)
--   after a crash           losses, lost_at, crowd (its bisection size), strikes (attempts used)
--   all that stays at the end   format, model, digest, state, seq, losses, tenant, notify, notice
--   and if it failed        all that it was submitted with; failed (the time), code, message
--
-- Times are milliseconds on Redis's clock. Chunks are opaque here, and so are jobs but for the
-- names of their fields.

local VERSION = 9
local FORMAT = 2 -- Of a record and of its job. formats.py says what a job of format 1 means.

local DEFAULT_LEASE = 5000
local DEFAULT_RETENTION = 24 * 3600 * 1000
local DEFAULT_SLOTS = 4
local MAX_REAPED = 1000 -- Per kind and call, since Redis serves nobody else meanwhile.
local SEPARATOR = '\6\22' -- kombu's. A model's name cannot hold it.

local PRIORITIES = { 'high', 'normal', 'low' }
local QUEUES = { 'takeover', 'high', 'normal', 'low' }

local MODELS, SERVED, WORKERS = 'tokenspool:models', 'tokenspool:served', 'tokenspool:workers'
local CALLERS, UNREAD = 'tokenspool:callers', 'tokenspool:unread'

local call -- It is `redis.call`, which does not exist yet while the library loads.

local function key(kind, name) return 'tokenspool:' .. kind .. ':' .. name end

-- A kind of key that each tenant has for itself. A tenant's name holds no colon.
local function owned(kind, tenant) return tenant and tenant ~= '' and kind .. '@' .. tenant or kind end

-- What stays true for the rest of this call, which may be about hundreds of jobs.
local known

local function clock()
  if not known.now then
    local time = call('TIME')
    known.now = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  return known.now
end

-- The same as text. Lua takes as long to write out a number as Redis takes to run a command.
local function timestamp()
  known.timestamp = known.timestamp or tostring(clock())
  return known.timestamp
end

local function limit(model, name, default)
  local tag = name .. ':' .. model
  known[tag] = known[tag] or tonumber(call('HGET', key('limits', model), name)) or default
  return known[tag]
end

local function find(id)
  local record = key('job', id)
  local fields = call('HMGET', record, 'state', 'model', 'owner', 'seq', 'lane', 'deadline',
    'notify', 'digest', 'losses', 'priority', 'affinity', 'format', 'server', 'pin', 'caller',
    'tenant', 'submitted', 'retries', 'failed')
  if not fields[1] then return nil end
  return {
    id = id, record = record, state = fields[1], model = fields[2], lease_id = fields[3],
    seq = tonumber(fields[4]) or 0, queue = fields[5], deadline = tonumber(fields[6]),
    notify = fields[7], digest = fields[8], losses = tonumber(fields[9]) or 0,
    priority = fields[10], affinity = fields[11], format = tonumber(fields[12]),
    server = fields[13], pin = fields[14], caller = fields[15], tenant = fields[16],
    submitted = fields[17], retries = fields[18], failed = fields[19],
  }
end

-- It cannot fail, since a job must be able to end even if somebody has spoilt this key.
local function count_tokens(job)
  return (tonumber(redis.pcall('STRLEN', key('tokens', job.id))) or 0) / 4
end

-- A number that changes whenever Redis may have lost writes: at each restart and each failover. It
-- is always 0 if an ACL denies INFO.
local function server()
  if not known.server then
    local info = redis.pcall('INFO', 'replication')
    local id = type(info) == 'string' and info:match('master_replid:(%x%x%x%x%x%x%x)')
    known.server = tostring(id and tonumber(id, 16) + 1 or 0)
  end
  return known.server
end

-- A lost chunk is made again under its old number, perhaps with other text. So a chunk that is not
-- written by the server which took its job names its own, and a reader can tell the two apart. A
-- retry uses the numbers again too.
local function add_chunk(send, job, seq, chunk)
  local stream, entry = key('stream', job.id), seq .. '-0'
  if job.server == server() and not job.retries then
    return send('XADD', stream, entry, 'chunk', chunk)
  end
  return send('XADD', stream, entry, 'chunk', chunk, 'era', server() + (job.retries or 0))
end

-- Those that have loaded their model, and then those that are loading it.
local function live_workers()
  local workers, loading = {}, {}
  for _, name in ipairs(call('ZRANGE', WORKERS, 0, -1)) do
    local presence = call('GET', key('worker', name))
    local worker = presence and cmsgpack.unpack(presence)
    if worker then table.insert(worker.loading and loading or workers, worker) end
  end
  return workers, loading
end

-- How long a worker's leases last, by its --lease.
local function lease_time(request) return request.lease or DEFAULT_LEASE end
