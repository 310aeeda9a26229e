-- Times are milliseconds since 1970. The partial indexes serve the sweeps.

CREATE TABLE IF NOT EXISTS stock (
    item     TEXT PRIMARY KEY,
    quantity INTEGER NOT NULL CHECK (quantity >= 0)
) STRICT;

CREATE TABLE IF NOT EXISTS orders (
    id         INTEGER PRIMARY KEY,
    item       TEXT NOT NULL,
    quantity   INTEGER NOT NULL,
    status     TEXT NOT NULL DEFAULT 'unpaid', -- then 'paid' or 'closed', which are final
    pay_by_ms  INTEGER NOT NULL,
    extended   INTEGER NOT NULL DEFAULT FALSE,
    refund_due INTEGER NOT NULL DEFAULT FALSE  -- a payment came after it was closed
) STRICT;
CREATE INDEX IF NOT EXISTS unpaid_orders ON orders (id) WHERE status = 'unpaid';

CREATE TABLE IF NOT EXISTS meetings (
    id        INTEGER PRIMARY KEY AUTOINCREMENT, -- never reused, so an old timer cannot find a new meeting
    title     TEXT NOT NULL,
    zone      TEXT NOT NULL,
    starts_ms INTEGER NOT NULL,
    remind_ms INTEGER NOT NULL,
    reminder  TEXT                               -- the message, once it is time to send it
) STRICT;
CREATE INDEX IF NOT EXISTS meetings_to_remind ON meetings (id) WHERE reminder IS NULL;

CREATE TABLE IF NOT EXISTS coupons (
    code       TEXT PRIMARY KEY,
    status     TEXT NOT NULL DEFAULT 'active', -- then 'redeemed' or 'expired'
    expires_ms INTEGER NOT NULL
) STRICT;
CREATE INDEX IF NOT EXISTS active_coupons ON coupons (code) WHERE status = 'active';
