//! Requests that test a broker's permissions and settings without creating a topic or a group.

use std::collections::HashMap;
use std::time::Duration;

use bytes::Bytes;
use expiry_core::backend::CallDeadline;
use expiry_core::{Error, Result};
use serde::Deserialize;

use super::broker::build_send_request;
use super::frame::Request;
use super::{Broker, Delay, OutgoingMessage, PopRequest, TopicSpec, request_code, response_code, route};

/// Above every `timerMaxDelaySec`, which is a 32-bit number of seconds.
const EXCESSIVE_DELAY: Duration = Duration::from_secs(1 << 32);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GroupList {
    subscription_group_table: HashMap<String, GroupSettings>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GroupSettings {
    consume_enable: bool,
}

impl Broker {
    /// Stores `message` in `topic`, unless that is missing.
    pub async fn probe_send(&self, topic: &str, message: &OutgoingMessage, deadline: CallDeadline) -> Result<()> {
        let response = self.send_request(build_send_request(topic, false, message, Delay::None), deadline).await?;
        if response.code == response_code::OK { Ok(()) } else { Err(self.convert_error(&response)) }
    }

    /// Tests that a send to `topic` would be accepted, after creating the topic if necessary. Nothing is stored: the
    /// broker refuses the delay, which it checks after the ACL and the topic's `perm`.
    pub async fn probe_send_permission(&self, topic: &str, deadline: CallDeadline) -> Result<()> {
        let message = OutgoingMessage::new(Bytes::from_static(b"expiry doctor"));
        let request = build_send_request(topic, false, &message, Delay::Timer(EXCESSIVE_DELAY));
        let response = self.send_request(request, deadline).await?;
        match response.code {
            response_code::ILLEGAL_MESSAGE if response.remark().contains("max delay") => Ok(()),
            // `ensure_topic` starts with this request.
            response_code::NO_TOPIC => {
                let response =
                    self.send_request(Request::new(request_code::TOPIC_CONFIG).field("topic", topic), deadline).await?;
                match response.code {
                    response_code::OK | response_code::NO_TOPIC => Ok(()),
                    _ => Err(self.convert_error(&response).with_context(format_args!("cannot create topic {topic}"))),
                }
            }
            _ => Err(self.convert_error(&response)),
        }
    }

    /// Tests that `group` could pop from `topic`. An acknowledgement needs the same permissions.
    pub async fn probe_pop(&self, topic: &TopicSpec, group: &str, deadline: CallDeadline) -> Result<()> {
        // The broker refuses the queue id after it checks the ACL and the topic, and before it creates the group.
        let pop =
            PopRequest { topic, group, count: 1, invisible_time: Duration::from_mins(1), poll_timeout: Duration::ZERO };
        let response = self.send_request(pop.build_request(i32::MAX), deadline).await?;
        if !response.remark().contains("queueId") {
            return Err(self.convert_error(&response));
        }
        // The request for a single group would create it.
        let response = self.send_request(Request::new(request_code::LIST_GROUPS), deadline).await?;
        let groups: GroupList = match response.code {
            response_code::OK => route::parse(&response.body).map_err(|_| self.build_malformed_error())?,
            // `diagnose` already warns that the settings are hidden from such a login.
            response_code::NO_PERMISSION => return Ok(()),
            _ => return Err(self.convert_error(&response)),
        };
        match groups.subscription_group_table.get(group) {
            Some(GroupSettings { consume_enable: false }) => Err(Error::access_denied(format_args!(
                "group {group} has consumeEnable=false on {}",
                self.name.escape_debug()
            ))),
            _ => Ok(()),
        }
    }
}
