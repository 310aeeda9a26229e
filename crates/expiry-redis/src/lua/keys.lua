-- Begins every script. `record.rs` describes what these keys hold.
local INDEX, PAYLOADS, STATES, WAKE, QUARANTINE, DESCRIPTION = unpack(KEYS)
-- A score is `band * BAND_WIDTH + time`. Bands 0 to 4 are the phases; the others are stripes of pending timers.
local BAND_WIDTH, FIRST_STRIPE, BAND_COUNT = 2 ^ 48, 5, 32
local call = redis.call

