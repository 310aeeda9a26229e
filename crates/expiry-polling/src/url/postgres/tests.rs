use super::*;
use crate::driver::Driver as _;

/// Parses `[VARIABLE=value ]location?options`.
fn parse_case(case: &str) -> Result<Endpoint<Postgres>> {
    let (variable, rest) = case.split_once(' ').unwrap_or(("", case));
    let environment = |name: &str| Some(variable.strip_prefix(name)?.strip_prefix('=')?.to_owned());
    build_endpoint(&mut StoreUrl::parse(&format!("postgres://{rest}"))?, &environment)
}

#[test]
fn parse_pairs_hosts_with_ports() {
    for (case, expected) in [
        ("a,b:2/db", "a:5432 b:2"),
        ("PGPORT=7 a,b/db", "a:5432 b:5432"),
        ("PGPORT=7 a/db", "a:7"),
        ("a:1/db?host=b,c", "b:1 c:1"),
        ("a:1,b:2?port=3", "a:3 b:3"),
        ("[::1]:5,[::2]/db", "::1:5 ::2:5432"),
        ("u:p@/db?host=/run/pg", "/run/pg:5432"),
        ("%2Frun%2Fpg:6/db", "/run/pg:6"),
        ("PGHOST=a,b /db?port=1,2", "a:1 b:2"),
        ("?hostaddr=127.0.0.1,::1", "127.0.0.1:5432 ::1:5432"),
    ] {
        let hosts = parse_case(case).unwrap().hosts;
        let addresses: Vec<_> = hosts.iter().map(|host| Postgres::format_address(&host.options)).collect();
        assert_eq!(addresses.join(" "), expected, "{case}");
    }
}

#[test]
fn parse_passes_login_and_settings_to_sqlx() {
    let case = "u%40x:p#@:%2F@a/d%20b?options=-ca%3D1+2&options[b]=3&fallback_application_name=shop";
    let options = &parse_case(case).unwrap().hosts[0].options;
    assert_eq!((options.get_username(), options.get_database()), ("u@x", Some("d b")));
    assert_eq!((options.get_options(), options.get_application_name()), (Some("-ca=1+2 -c b=3"), Some("shop")));
    let url = sqlx::ConnectOptions::to_url_lossy(&options.clone().username("u"));
    assert_eq!(url.password(), Some("p%23%40%3A%2F"));
}

#[test]
fn parse_selects_tls_mode_and_fallback() {
    for (case, expected) in [
        ("a", "Prefer Some(Disable)"),
        ("PGSSLMODE= a", "Prefer Some(Disable)"),
        ("a?sslmode=allow", "Disable Some(Prefer)"),
        ("a?sslmode=allow&sslrootcert=Cargo.toml", "Disable Some(VerifyCa)"),
        ("a?sslrootcert=Cargo.toml", "VerifyCa Some(Disable)"),
        ("a?ssl-mode=require&ssl-ca=Cargo.toml", "VerifyCa None"),
        ("PGSSLROOTCERT=-----BEGIN----- a?sslmode=require", "VerifyCa None"),
        ("a?sslrootcert=system", "VerifyFull None"),
        ("PGSSLMODE=disable a?ssl=true", "Require None"),
        ("PGREQUIRESSL=1 a", "Require None"),
        ("PGTARGETSESSIONATTRS=standby a?sslmode=disable&sslrootcert=missing", "Disable None"),
    ] {
        let host = &parse_case(case).unwrap().hosts[0];
        let fallback_mode = host.fallback_options.as_ref().map(PgConnectOptions::get_ssl_mode);
        assert_eq!(format!("{:?} {fallback_mode:?}", host.options.get_ssl_mode()), expected, "{case}");
    }
}

#[test]
fn parse_error_has_reason_and_no_password() {
    for (case, expected) in [
        ("u:hunter2@a?channel_binding=require", "no channel binding"),
        ("PGGSSENCMODE=require a", "PGGSSENCMODE can only be disable or prefer"),
        ("PGREQUIREAUTH=scram-sha-256 a", "PGREQUIREAUTH is not supported"),
        ("a?sslpassword=hunter2", "cannot decrypt"),
        ("a?target_session_attrs=standby", "writable"),
        ("a?sslmode=require&sslrootcert=system", "must be verify-full"),
        ("a?sslnegotiation=direct", "require or stricter"),
        ("a?sslmode=require&ssl-mode=disable", "twice"),
        ("a?sslmode=", "must be one of"),
        ("a?SSLMODE=require", "unknown"),
        ("a?connect_timeout=5s", "integer"),
        ("a,b?port=1,2,3", "3 ports for 2 hosts"),
        ("a,b?hostaddr=::1", "1 addresses for 2 hosts"),
        ("a?service=hunter2", "not in PGSERVICEFILE"),
        ("[::1/db", "IPv6"),
        ("u:hunter2/db", "port"),
        ("u:1/hunter2@a/db", "percent-encode"),
        ("u:1?sslmode=hunter2@a/db", "must be one of"),
        ("a?password=x&hunter2", "%26"),
    ] {
        let error = parse_case(case).err().expect(case);
        assert!(error.to_string().contains(expected) && !format!("{error:?}").contains("hunter2"), "{case}: {error}");
    }
}
