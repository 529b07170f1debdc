fn spend_twice(permit: toolgate::Permit) {
    let _ = (permit.clone(), permit);
}

fn main() {
    let _ = spend_twice;
}
