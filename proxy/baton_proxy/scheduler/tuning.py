"""Every constant that steers the scheduler's decisions, with its reason.

Costs are in misses: requests that are expected to miss a latency target. The limits on the
scheduler's own memory and CPU time are not here, but beside the code that they bound.
"""

# What things cost

# A second of delay, as misses per lifetime of a usual request. A client that waits for each answer
# gets that many fewer, but most clients care far more that the targets are met.
DELAY_WEIGHT = 0.17
# That price grows by so many times if, for long, as many wait as run. Engines that cannot keep up
# must not trade much throughput for the targets of a few.
QUEUE_WEIGHT = 7.0
# A second of prefill delays its own request, and about this many that queue behind it.
WORK_WEIGHT = 3.0
# A split takes a second call and a lease, and can fail in more ways, so it must save this much.
SPLIT_COST = 0.02
# The misses for evicting a usual prompt's KV from a cache that is full of live conversations.
EVICTION_WEIGHT = 2.0
# What a stream is still worth once it is late, or is in the way of many prompts. Its user
# would notice a stall, so that is avoided where it costs others little.
LOST_WEIGHT = 0.15
# A second of the last free engine is worth this many seconds of delay, even while no long prompt
# has come. So streams gather until that slows them by about a sixth, and the first finds an engine.
LAST_ENGINE_WEIGHT = 0.35

# Waiting

# The prefill backlog that an engine is given, as a share of the TTFT target. It covers the time
# that a leg takes to reach the engine. The rest waits in the proxy, where it can be reordered.
DEPTH_SHARE = 0.05
# The same in seconds, at most, and where there are no targets.
MAX_DEPTH_SECS = 0.5
# A late request gives way to timely ones for this many times its TTFT target, and no longer.
PATIENCE = 8.0
MAX_PATIENCE_SECS = 20.0  # clients time out, whatever the target is

# Estimates

# An estimate follows about this many of the last samples, so that one cannot move it far.
MEMORY_SAMPLES = 10
# A sample counts as at most so many times the usual error. It is also how many times that error
# an engine must be slower than its peers to be treated as slower.
OUTLIER = 3.0
# The least error that is assumed of any estimate, since a run of exact ones is luck.
LEAST_ERROR = 0.02
# Rates are averaged over both of these, and the higher counts. The short one notices a burst. The
# long one outlasts a lull, since an engine takes as long to come free as its longest answer.
QUICK_SECS, SLOW_SECS = 2.0, 20.0
# What is not measured again fades in this time: a link that was slow is tried again, and a
# conversation that has paused for much longer is taken to have ended.
FADE_SECS = 60.0
# A stall that is below this share of its prefill shows that engines run the two in one step.
MIXED_SHARE = 0.65
# Tokens that are estimated from bytes are off by this factor at most, and usually by its root.
# One unexpected hit or miss, which that may explain, changes a cache's assumed size by no more.
MISCOUNT = 1.25
ANSWER_TOKENS = 256  # assumed of an answer, until some like it have ended

# Caches

# The chance that a prefix is gone is its age, as a share of the cache, to this power. The age is
# known to about a tenth, so that chance is slight until the prefix is near the cache's end.
DOUBT_POWER = 8
SURE_DOUBT = 0.005  # below this chance a prefix is counted on; it is in the cache's newer half
# A cache is overfull once the conversations that will come back fill this share of it. The rest
# holds what has no further use, such as ended conversations and the copies that splits leave.
FULL_SHARE = 0.85
# A conversation that fits in no cache waits for the most overfull one. For each time that it waits
# out its patience, it may go to this further share of the engines.
GIVEN_UP_SHARE = 0.125

# Priorities and overload

# Higher priorities can reserve this share of the slots and of the KV memory, so that one burst
# does not idle the whole fleet afterwards.
MOST_RESERVED = 0.5
# A prompt may have to wait for a lower priority's for this share of its own prefill time.
RESERVED_DEPTH = 0.2
# Overload is a queue that has grown in each of so many periods in a row. That outlasts the start
# of most load tests. Slow growth needs the longer period to stand out from chance.
RISES = 5
RISE_SECS = (4.0, 30.0)
# When requests are refused, this share of the number that run stay, so that no slot is left idle.
KEPT_SHARE = 0.25
