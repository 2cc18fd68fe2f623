# WordPress. A wrong password gets the form again with 200; a right one gets a redirect and a cookie.
listen: 127.0.0.1:8080
admin: { listen: 127.0.0.1:9090 }
upstreams:
  app: http://127.0.0.1:3000
state_dir: state

routes:
  # XML-RPC takes passwords too, many in one request, where Weir cannot count them.
  - { name: xmlrpc, path: /xmlrpc.php/*, deny: 403 }
  # PHP also runs the script for paths below it.
  - name: login
    path: /wp-login.php/*
    methods: POST
    login:
      account: form.log
      success: { status: 302, cookie: "wordpress_logged_in_*" }
      # The same script takes other forms, such as the one for a lost password.
      when: { form.log: "*" }
  - { name: rest, path: /* }
